# shellcheck shell=bash
# shellcheck disable=SC2154 # `step` and `sink` belong to the command that runner.sh is executing.
# Captures a command's output: a sink process copies it from a pipe to the files $step.out.aaaaaa, .aaaaab and so on.

PIECE_BYTES=262144 # runner.ts counts dropped output with the same figure

# Descriptor 6 reads a pipe that the sink holds open and never writes to, so its end is the sink's.
[[ -d /proc/self/fd ]] && exec 6< <(:)

# Sets `sink`, and opens descriptor 8 to it. A pipe rather than a file: `echo > /dev/stderr` would truncate a file.
start_sink() {
  local alive=/proc/self/fd/6
  [[ -e $alive ]] || alive=/dev/null
  { exec 8> >(run_sink >/dev/null 2>&1 6<&- 7>&- 9<&-); } 5>"$alive"
  sink=$!
}

sink_ends_within() {
  [[ -e /proc/self/fd/6 ]] || return 1
  read -r -t "$1" -u 6 _
  (($? == 1))
}

run_sink() {
  if hash -t split; then exec split -a 6 -b "$PIECE_BYTES" - "$step.out."; else split_with_dd; fi
}

# Debian's busybox has no split. This shell also sleeps while dd works, so $step.busy tells `drain` the difference.
split_with_dd() {
  local letters=abcdefghijklmnopqrstuvwxyz number=0 size=0 byte suffix rest
  while IFS= read -r -d '' -n 1 byte; do
    echo >"$step.busy"
    for ((rest = number, suffix = 0; ${#suffix} < 7; rest /= 26)); do suffix=${letters:rest%26:1}$suffix; done
    suffix=${suffix%0}
    {
      if [[ $byte ]]; then printf %s "$byte"; else printf '\0'; fi
      ((size + 1 < PIECE_BYTES)) && read -t 0 && dd bs=$((PIECE_BYTES - size - 1)) count=1
    } >>"$step.out.$suffix"
    size=$(wc -c <"$step.out.$suffix")
    ((size < PIECE_BYTES)) || size=0 number=$((number + 1))
    : >"$step.busy"
  done
}

# Keeps the first piece and the last two, so a flood fills neither memory nor disk. Sets `pieces` to those.
prune() {
  pieces=("$step".out.*)
  ((${#pieces[@]} > 3)) || return 0
  rm -f -- "${pieces[@]:1:${#pieces[@]}-3}"
  pieces=("${pieces[0]}" "${pieces[@]: -2}")
}

# Waits until all that the command wrote is on disk. Fails if a background child still holds the pipe:
# the sink is then asleep on it, or has since copied more than a pipe holds.
drain() {
  local proc pieces tick asleep=0 filled=0 last='' newest
  for ((tick = 0; tick < 10000 && asleep < 10 && filled < 4; tick++)); do
    is_running "$sink" || return 0
    if [[ ! -s $step.busy ]] && { ! read_proc "$sink" || [[ ${proc[0]} == S && ! -s $step.busy ]]; }; then
      ((asleep++))
    fi
    if ((tick % 10 == 9)); then
      prune
      newest=${pieces[*]: -1}
      [[ $newest == "$last" ]] || last=$newest filled=$((filled + 1))
    fi
    nap 0.001
  done
  return 1
}

# What a background child prints from here on belongs to no turn. Without a reader it would die of SIGPIPE.
discard_rest() {
  {
    cat <&7 >/dev/null 7<&- 9<&- &
    kill -KILL "$sink"
    while is_running "$sink"; do nap 0.001; done
  } 7<"/proc/$sink/fd/0"
}
