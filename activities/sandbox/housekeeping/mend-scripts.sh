# shellcheck shell=bash
# Takes the byte order mark and the CR of CRLF out of the scripts in folder $1, if its script $2 has either.
# Otherwise a script that differs from the rest may be a test's data.
mend() {
  local LC_ALL=C mark=$'\xef\xbb\xbf' first='' file line text
  [[ -f $1/$2 ]] && IFS= read -r first <"$1/$2"
  [[ $first == *$'\r' || $first == "$mark"* ]] || return 0
  shopt -s globstar 2>/dev/null
  for file in "$1"/*.sh "$1"/*/**/*.sh; do
    [[ -f $file ]] || continue
    text=$(while IFS= read -r line || [[ $line ]]; do printf '%s\n' "${line%$'\r'}"; done <"$file")
    printf '%s\n' "${text#"$mark"}" >"$file" || return
  done
}
