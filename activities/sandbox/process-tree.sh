# shellcheck shell=bash
# Builtins only: these must work when the sandbox cannot start another process.

# Sleeps. Descriptor 9 is a pipe that never has data; the bash of macOS cannot wait on it for fractions of a second.
if ((BASH_VERSINFO[0] >= 4)); then
  exec 9<> <(:)
  nap() { read -r -t "$1" -u 9 _ || :; }
else
  nap() { sleep "$1"; }
fi

# Sets `proc` to the fields of process $1: its state, parent and process group, and at 19 its start.
read_proc() {
  local line=
  read -r -d '' line <"/proc/$1/stat"
  # shellcheck disable=SC2206 # The fields after the name are plain words.
  proc=(${line##*) })
  [[ $line ]]
} 2>/dev/null

# A stopped process does not count: nothing will wake it.
is_running() {
  local proc
  if read_proc "$1"; then [[ ${proc[0]} != [ZT] ]]; else kill -0 "$1" 2>/dev/null; fi
}

# A mark is a number that children inherit twice over: in the variable $2 (NAME=mark), and as their limit on
# file locks, which Linux does not enforce. The limit survives `env -i` and a daemon's rewriting of its title.
has_mark() {
  local entry=
  read -r -d '' entry <"/proc/$1/limits"
  [[ $entry == *" ${2#*=} "* ]] && return 0
  while IFS= read -r -d '' entry; do
    [[ $entry == "$2" ]] && return 0
  done <"/proc/$1/environ"
  return 1
} 2>/dev/null

# Kills process group $2, every process with the mark $1, the processes named after those, and all their descendants.
# The mark finds daemons that left the group. Each is stopped first, so that none can fork out of reach.
# Sets `spared` to those that this user may not kill.
kill_tree() {
  local mark=$1 group=${2-} doomed=() proc path pid round found=1
  spared=()
  for pid in "${@:3}"; do kill -STOP "$pid" && doomed[pid]=$pid; done
  [[ $group ]] && kill -STOP -- "-$group"
  for ((round = 0; found && round < 20; round++)); do
    found=0
    for path in /proc/[0-9]*; do
      pid=${path#/proc/}
      [[ -z ${doomed[pid]-} ]] && read_proc "$pid" || continue
      if [[ ${proc[2]} == "$group" || ${doomed[proc[1]]-} || ${doomed[proc[2]]-} ]] || has_mark "$pid" "$mark"; then
        kill -STOP "$pid" || spared+=("$pid")
        doomed[pid]=$pid found=1
      fi
    done
  done
  kill -KILL -- "${doomed[@]}" ${group:+"-$group"}
  return 0
} 2>/dev/null
