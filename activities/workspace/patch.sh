# shellcheck shell=bash
# shellcheck disable=SC2154
# From trees to patches, and from a patch to files. See common.sh.

DIFF=(git diff-tree -r --no-renames)
PATCH=("${DIFF[@]}" -p --binary --full-index)
EMPTY_TREE=4b825dc642cb6eb9a060e54bf8d69288fbee4904

raw_diff() { "${DIFF[@]}" -z "$1" "$2" >"$out"; }

# Gives a patch of at most $3 MiB. $out.before gets the files that it changes, whole, as a patch that adds them.
patch() {
  local errors
  trap '' XFSZ
  ulimit -f $(($3 * 1024))
  errors=$({
    "${PATCH[@]}" "$1" "$2" >"$out" &&
      "${DIFF[@]}" -z --name-only --diff-filter=DMT "$1" "$2" | with_paths "${PATCH[@]}" "$EMPTY_TREE" "$1" -- >"$out.before"
  } 2>&1) && return 0
  [[ $errors != *'File too large'* && $errors != *'write failure'* ]] || errors="the patch is larger than $3 MiB"
  rm -f -- "$out" "$out.before"
  fail "$errors"
}

# Gives tree $1 with the index entries in file $2.
amend() { git read-tree "$1" && git update-index -z --index-info <"$2" && git write-tree >"$out"; }

# Prints tree $1 with patch file $2.
patched() { git read-tree "$1" && { [[ ! -s $2 ]] || git apply --cached --whitespace=nowarn "$2"; } && git write-tree; }

# Makes the files that differ between trees $1 and $2 as they are in the index, which is $2, and touches no other.
# They then belong to $3 (uid:gid), as they did where the agent made them.
check_out() {
  local path folders=() made=() index
  "${DIFF[@]}" -z -t --name-only --diff-filter=D "$1" "$2" >"$out.gone" &&
    "${DIFF[@]}" -z --name-only --diff-filter=AMT "$1" "$2" >"$GIT_DIR/applied" || return 1
  while IFS= read -r -d '' path; do
    if [[ -d $path && ! -L $path ]]; then folders+=("$path"); else printf '%s\0' "$path"; fi
  done <"$out.gone" >"$out.files"
  with_paths rm -f -- <"$out.files"
  for ((index = ${#folders[@]} - 1; index >= 0; index--)); do rmdir -- "${folders[index]}" 2>/dev/null; done
  if [[ $3 ]]; then
    "${DIFF[@]}" -z -t --name-only --diff-filter=A "$1" "$2" >"$out.new"
    while IFS= read -r -d '' path; do [[ -d $path && ! -L $path ]] || made+=("$path"); done <"$out.new"
  fi
  # One of the image's processes may make a file again between git's removing and creating it.
  for index in 1 2 3 4 5 ''; do
    [[ $index ]] || return 1
    git checkout-index -f -z --stdin <"$GIT_DIR/applied" && break
  done
  [[ -z $3 ]] || { ((${#made[@]} == 0)) || printf '%s\0' "${made[@]}"; cat "$GIT_DIR/applied"; } | with_paths chown -h -- "$3"
}

# Applies patch file $4, which turns tree $2 into $3, to a workspace that is tree $1. $5 is its `before` file, and $6 the owner.
apply() {
  local from=$1 tree
  enter
  if [[ $1 == "$2" ]]; then
    tree=$(patched "$from" "$4") || exit 1
    [[ $tree == "$3" ]] || fail "the patch gives tree $tree instead of $3"
  elif ! { from=$(patched "$EMPTY_TREE" "$5") && tree=$(patched "$from" "$4"); } 2>/dev/null; then
    # The first release kept no such file, so its patches must fit what is here.
    from=$1
    tree=$(patched "$from" "$4") || exit 1
  fi
  rm -f -- "$4" "$5"
  check_out "$from" "$tree" "$6" && : >"$out"
}
