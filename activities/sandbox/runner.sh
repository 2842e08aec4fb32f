# shellcheck shell=bash
# The runner: one attached shell that runs a sandbox's commands, each at most once.
#
# A request is a count and that many fields, each ended by NUL. The field "+N" stands for the N bytes that follow it,
# since bash reads up to a delimiter one byte at a time. A reply is any bytes, then a line
# "<boundary> <status> <details>". A command is recorded under its id in $state:
#   ID.owner   the runner that started it      ID.out.*   its output, in pieces      ID.done   its outcome
# Standard error that is kept apart has pieces of its own, as if of a command ID.err.
# The file `ready` holds the version of these records. An empty one is version 1.
# The runner outlives its connection until the command is recorded, so another runner can hand over the outcome.

# Saved for the commands, since a variable of this script may have the name of one of the task's.
inherited=$(export -p)
LC_ALL=C
shopt -s nullglob
# Commands get the defaults back, so `pkill bash` ends only the command.
trap '' TERM INT HUP
trap : USR2

reply() { printf '\n%s %s\n' "$boundary" "$*"; }

# Creates file $1 if nobody has.
claim() {
  local claimed=1
  set -C
  echo "$$" >"$1" && claimed=0
  set +C
  return "$claimed"
} 2>/dev/null

# Sets `now` in hundredths of a second.
read_clock() {
  if read -r now _ </proc/uptime; then now=$((10#${now/./})); else now=$((SECONDS * 100)); fi
} 2>/dev/null

# Sets `oom_kills` from the sandbox's own cgroup, version 2 or 1.
read_oom_kills() {
  local file key value
  oom_kills=0
  ((own_cgroup)) || return 0
  for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
    [[ -r $file ]] || continue
    while read -r key value; do [[ $key == oom_kill ]] && oom_kills=$value; done <"$file"
  done
}

# Sets `now`, and `stood` to the time for which the sandbox has stood still. A freeze must time nothing out.
note_standstill() {
  read_clock
  # In one step, since a trap may call this while it runs.
  ((stood += now - noted < 100 ? 0 : now - noted, noted = now, stood == 0)) || echo "$stood" >"$step.stood"
  return 0
}

# Notes which piece is now the second, as a command's outcome does for its output.
prune_errors() {
  local step=$step.err pieces
  ((apart)) || return 0
  prune
  ((${#pieces[@]} < 2)) || echo "${pieces[1]##*.}" >"$step.done"
}

# Ends with status 3 once it has killed the command. Until it begins to, USR1 dismisses it.
watch_command() {
  local pieces spared
  trap 'note_standstill; exit 0' USR1
  while nap 0.05 && note_standstill && ((now - started - stood < limit)) && is_running "$$"; do
    prune
    prune_errors
  done
  trap '' USR1
  kill_tree "TRIALFLOW_COMMAND=$mark" "$pid"
  # What became root through su or sudo is left to `op_reap`, and the runner must not wait for it.
  ((${#spared[@]} == 0)) || echo "${spared[*]}" >"$step.spared"
  [[ " ${spared[*]} " != *" $pid "* ]] || kill -USR2 "$$"
  return 3
}

# Takes the folder, the command and its variables.
become_command() {
  trap - TERM INT HUP
  set -- "$@" "TRIALFLOW_COMMAND=$mark"
  {
    # Out of memory, the kernel should pick the command rather than the runner.
    echo 1000 >/proc/self/oom_score_adj
    ulimit -S -x "$mark"
    eval "$inherited"
  } 2>/dev/null
  cd -- "$1" || exit 1
  export "${@:3}" 2>/dev/null
  # With these, bash may print something as it starts. That is no part of the command's output.
  if [[ ${BASH_ENV-}${LD_PRELOAD-} || ($LC_ALL && $LC_ALL != C) || -s /etc/ld.so.preload ]]; then
    export TRIALFLOW_SCRIPT=$2
    exec -a bash "$BASH" -c 'set +xv; exec >&88 2>&89 88>&- 89>&-; export -n TRIALFLOW_SCRIPT; eval -- "$TRIALFLOW_SCRIPT"' 88>&1 89>&2 >/dev/null 2>&1
  fi
  exec -a bash "$BASH" -c -- "$2"
}

# A process closes its files a moment before it is gone.
has_exited() {
  local proc tick
  for ((tick = 0; tick < 10; tick++)); do
    read_proc "$pid" && [[ ${proc[0]} != Z ]] || return 0
    nap 0.0002
  done
  return 1
}

# Sets `code` and `timed_out`.
await_command() {
  local watcher
  watch_command </dev/null >/dev/null 2>&1 &
  watcher=$!
  # `wait` also returns for a command that was stopped while job control was still on.
  while
    wait "$pid"
    code=$?
    ((code > 128)) && kill -0 "$pid"
  do nap 0.02; done
  kill -USR1 "$watcher"
  wait "$watcher"
  timed_out=$(($? == 3 || $? == 128 + 12))
}

execute() {
  local started noted pid sink code timed_out=0 oom_before pieces=() stood=0 homeless=0 error_sink
  [[ -d $1 && -x $1 ]] || homeless=1
  read_oom_kills
  read_clock
  started=$now noted=$now oom_before=$oom_kills
  if ((apart)); then
    step=$step.err start_sink
    error_sink=$sink
    exec 7>&8 8>&-
  fi
  start_sink
  ((apart)) || exec 7>&8
  set -m
  become_command "$@" </dev/null >&8 2>&7 6<&- 7>&- 8>&- 9<&- &
  pid=$!
  set +m
  exec 7>&- 8>&-
  # Most commands are over at once, and those need no watcher.
  if sink_ends_within 0.05 && has_exited; then
    wait "$pid"
    code=$?
    [[ ! -e $step.out.aaaaad ]] || prune
    [[ ! -e $step.err.out.aaaaad ]] || prune_errors
    note_standstill
  else
    note_standstill
    await_command
    drain || discard_rest
    ((!apart)) || step=$step.err sink=$error_sink drain || sink=$error_sink discard_rest
    prune
    prune_errors
    [[ ! -f $step.stood ]] || read -r -n 12 stood <"$step.stood"
    [[ $stood =~ ^[1-9][0-9]*$ ]] || stood=0
    read_clock
  fi
  read_oom_kills
  pieces+=(.aaaaab .aaaaab)
  echo "$code $timed_out $((oom_kills > oom_before)) $((now - started - stood)) ${pieces[1]##*.} $homeless" >"$step.done"
} 2>/dev/null

# Waits for a command that another runner started, for as long as that runner works.
await_owner() {
  local owner='' patience=200
  until [[ -s $step.done ]]; do
    read -r owner <"$step.owner" || [[ -e $step.owner ]] || return
    if [[ $owner ]]; then is_running "$owner"; else ((patience--)); fi || break
    nap 0.02
  done
  [[ -s $step.done ]] || kill_tree "TRIALFLOW_COMMAND=$mark"
} 2>/dev/null

# Prints a file of fewer than $2 bytes without starting a process, unless it is large or has many NULs.
send_small() {
  local parts=() part size=0 most=$(($2 < 16384 ? $2 : 16384))
  {
    while IFS= read -r -d '' -n 16384 part; do
      parts+=("$part")
      ((size += ${#part} + 1, size < most && ${#parts[@]} < 64)) || return 1
    done
  } 2>/dev/null <"$1" || return 1
  ((size + ${#part} < most)) || return 1
  ((size == 0)) || printf '%s\0' "${parts[@]}"
  printf %s "$part"
}

# $1 is the suffix of the second piece. Listing the folder would take longer with every command.
send_output() {
  [[ -x $cat ]] || return 1
  if [[ $1 == aaaaab && ! -e $step.out.aaaaab ]]; then
    [[ ! -e $step.out.aaaaaa ]] || send_small "$step.out.aaaaaa" "$PIECE_BYTES" || cat -- "$step.out.aaaaaa"
  else
    cat -- /dev/null "$step".out.*
  fi
}

op_run() {
  local step=$state/$1 mark=$2 limit=$3 outcome piece
  shift 3
  if [[ -e $state/ready ]]; then
    if claim "$step.owner"; then execute "$@"; else await_owner; fi
  fi
  if [[ ! -e $state/ready ]]; then
    reply wiped
  elif { read -r outcome <"$step.done"; } 2>/dev/null; then
    piece=${outcome#* * * * }
    if send_output "${piece%% *}"; then reply done "$outcome"; else reply wiped; fi
  elif [[ -s $step.owner && ! -e $step.done ]]; then
    reply orphaned
  else
    reply error "cannot keep its records in $state"
  fi
}

op_run_apart() {
  local apart=1
  op_run "$@"
}

op_errors() {
  local step=$state/$1.err piece=aaaaab
  [[ ! -f $step.done ]] || read -r -n 6 piece <"$step.done"
  if send_output "$piece"; then reply done "$piece"; else reply wiped; fi
}

# As root, kills what a command that timed out has left. The command's user wrote the list,
# so only processes of the last $3 hundredths of a second count.
op_reap() {
  local listed=() young=() pid proc spared
  read_clock
  [[ ! -f $state/$1.spared ]] || read -r -a listed <"$state/$1.spared"
  for pid in "${listed[@]}"; do
    [[ $pid =~ ^[1-9][0-9]*$ ]] && read_proc "$pid" && ((pid != $$ && proc[19] >= now - $3)) && young+=("$pid")
  done
  kill_tree "TRIALFLOW_COMMAND=$2" '' "${young[@]}"
  reply done
} 2>/dev/null

# Kills command $1, which has the mark $2, and its descendants. Those that have become daemons are left.
op_stop() {
  local owner path proc spared
  if [[ ! -s $state/$1.done ]] && read -r owner <"$state/$1.owner"; then
    for path in /proc/[0-9]*; do
      read_proc "${path#/proc/}" && [[ ${proc[1]} == "$owner" && ${proc[2]} == "${path#/proc/}" ]] &&
        has_mark "${proc[2]}" "TRIALFLOW_COMMAND=$2" && kill_tree TRIALFLOW_COMMAND=none "${proc[2]}"
    done
  fi
  reply done
} 2>/dev/null

# Makes the state folder, then folders that every user may write to.
op_prepare() {
  if mkdir -p -- "$state" "$@" && chmod 777 "$state" "$@" && chmod +t "$state" && echo 1 >"$state/ready"; then
    reply done
  else
    reply error "cannot create $state $*"
  fi
}

op_mkdir() {
  [[ -d $1 ]] || mkdir -p -- "$1"
  reply done
} 2>/dev/null

# The 512-byte blocks of what has changed since `op_prepare`, for a sandbox that cannot be measured from outside.
op_usage() {
  local blocks
  blocks=$({
    find / -xdev -cnewer "$state/ready" -printf '%i %b\n'
    find /proc/[0-9]*/fd -lname '/* (deleted)' ! -lname '/memfd:*' ! -lname '/dev/*' -exec stat -L -c '%i %b' {} +
  } | awk '!seen[$1]++ { sum += $2 } END { if (NR) printf "%.0f", sum }')
  reply done "$blocks"
} 2>/dev/null

# Whether a process was killed though the sandbox never came near a memory limit of its own, by the kernel's read-only files. See `memoryKill` in cgroups.ts.
op_memory() {
  local dir=/sys/fs/cgroup peak='' limit='' oom_kills
  read_oom_kills
  ((oom_kills)) || { reply tight && return; }
  read -r limit <"$dir/memory.max" || read -r limit <"$dir/memory/memory.limit_in_bytes"
  read -r peak <"$dir/memory.peak" || read -r peak <"$dir/memory/memory.max_usage_in_bytes"
  if [[ $limit == max ]] || { [[ $peak && $limit ]] && ((peak < limit / 10 * 9)); }; then reply roomy; else reply tight; fi
} 2>/dev/null

op_read() {
  if [[ ! -f $1 ]]; then
    reply missing
  elif if (($3)); then dd "bs=$2" "skip=$3" count=1 <"$1" 2>/dev/null; else send_small "$1" "$2" || head -c "$2" <"$1"; fi then
    reply done
  else
    reply error "cannot read $1"
  fi
}

# The bytes follow the request. Any left unread would pass for requests, so a failed copy ends the runner.
op_write() {
  local target=$1
  { : >"$target"; } 2>/dev/null || target=/dev/null
  (($2 == 0)) || head -c "$2" >"$target" || exit 1
  if [[ $target == "$1" ]]; then
    reply done
  elif [[ -e $state/ready ]]; then
    reply error "cannot write $1"
  else
    reply wiped
  fi
}

serve() {
  local boundary=$1 state=$2 own_cgroup=$3 count field fields tool cat exactly=-N version= apart=0
  ((BASH_VERSINFO[0] * 10 + BASH_VERSINFO[1] >= 41)) || exactly=-n
  ulimit -x "$4" 2>/dev/null
  # An image's PATH may begin in the workspace. Commands get it back.
  [[ $state != /.trialflow ]] || PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
  for tool in cat chmod head dd mkdir rm wc; do
    hash "$tool" 2>/dev/null || { reply error "$tool: command not found" && exit 127; }
  done
  { [[ ! -f $state/ready ]] || read -r -n 9 version <"$state/ready"; } 2>/dev/null
  [[ $version != [2-9] ]] || { reply error "has records of format version $version. Upgrade trialflow" && exit 1; }
  hash split 2>/dev/null
  cat=$(hash -t cat)
  reply done
  while IFS= read -r -d '' count; do
    fields=()
    for (( ; count > 0; count--)); do
      IFS= read -r -d '' field || exit 0
      if [[ $field == +* ]]; then IFS= read -r -d '' "$exactly" "${field#+}" field || exit 0; fi
      fields+=("$field")
    done
    "op_${fields[0]}" "${fields[@]:1}"
  done
  exit 0
}
