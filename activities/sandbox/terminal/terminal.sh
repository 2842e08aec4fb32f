# shellcheck shell=bash
# Runs a person's command or shell in a sandbox. Not every back end can pass on the end of input, an exit code
# or a window's size, so those travel in the streams:
#   input    "bytes N" and a newline before each N bytes; "size ROWS COLUMNS"; "end"
#   output   ends with a mark and three digits, the exit code
# `enter`, which the caller defines, sets the working directory and the variables.

# $1 is the file that names the terminal, if there is one.
unframe() {
  local kind first second whole=
  trap '' TERM
  command -p dd iflag=fullblock </dev/null && whole=1
  while read -r kind first second; do
    case $kind in
      bytes)
        # Unlike BusyBox's head, dd reads no more than it is asked to.
        if [[ $whole ]]; then command -p dd "bs=$first" count=1 iflag=fullblock; else command -p dd bs=1 "count=$first"; fi || return
        ;;
      size)
        until [[ -s $1 ]]; do command -p sleep 0.05 || return; done
        command -p stty rows "$first" cols "$second" <"$(<"$1")"
        ;;
      *) return ;;
    esac
  done
} 2>/dev/null

# Each runs the source $1 on a new pseudo-terminal, and joins that to its own input and output.
with_script() { SHELL=$BASH script -qec "$1" /dev/null; }
with_python() {
  python3 -I -c 'import pty, sys
status = pty.spawn(sys.argv[1:])
sys.exit(128 + (status & 127) if status & 127 else status >> 8)' "$BASH" -c "$1"
}

# Prints the first of them that works here.
find_terminal() {
  local way
  for way in with_script with_python; do
    (enter && "$way" '[[ -t 0 ]] && exit 7') </dev/null >/dev/null 2>&1
    (($? != 7)) || { echo "$way" && return; }
  done
}

# Docker drops the output that a slow reader has not taken soon after the exit.
linger() { command -p cat >/dev/null; }

# Takes the mark, a path for its own files, and a command. Standard error goes to the pipe that `send_errors` reads.
serve() {
  # Here and in its helpers, so that `pkill bash` or `pkill cat` ends only what the person started.
  trap : TERM
  exec 3<&0 4>"$2.errors" 2>/dev/null
  (enter && "${@:3}") < <(unframe "$2.tty" <&3 4>&-) 2>&4 3<&- 4>&-
  set -- "$1" "$?"
  printf '\377%s%03d' "$@"
  printf '\377%s%03d' "$@" >&4
  linger
}

send_errors() {
  trap '' TERM
  command -p cat -- "$1.errors" && linger
}
