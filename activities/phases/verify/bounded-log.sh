# shellcheck shell=bash
# Keeps a verifier's log short. The verifier writes the file itself: behind a pipe, one that reads its own log would
# race with the copy. So a second process watches the size, and cuts out the middle.

BLOCK=65536
MOST_BYTES=$((512 * BLOCK))

# Stops the processes that write the log, so that a cut loses none of its end. Sets `held` to them, and `is_read`.
hold_writers() {
  local fd info pid
  held=() is_read=0
  for fd in /proc/[0-9]*/fd/*; do
    [[ $fd -ef $log ]] || continue
    pid=${fd#/proc/} info=
    pid=${pid%%/*}
    read -r -d '' info <"${fd/\/fd\///fdinfo/}"
    info=${info#*flags:}
    # The last digit of the flags is the access mode.
    if [[ ${info%%$'\n'*} == *0 ]]; then is_read=1; else kill -STOP "$pid" && held[pid]=$pid; fi
  done
}

# Leaves $1 blocks at the start, and up to one more at the end.
cut_middle() {
  local size skip
  size=$(wc -c <"$log")
  ((skip = size / BLOCK - $1, skip > $1)) || return 0
  dd if="$log" of="$log.tail" bs=$BLOCK skip=$skip count=$((MOST_BYTES / BLOCK)) || return
  dd if=/dev/null of="$log" bs=$BLOCK seek="$1"
  # The note of the cut before is among what goes.
  ((dropped += (skip - $1) * BLOCK - ${#note}))
  note=$'\n'"[$dropped bytes of output dropped]"$'\n'
  { printf %s "$note" && cat -- "$log.tail"; } >>"$log"
  rm -f -- "$log.tail"
}

# Watches the log $1 until standard input ends.
keep_short() {
  local log=$1 limit=$MOST_BYTES dropped=0 note='' held=() is_read size
  # The task's own start-up file and PATH apply here too.
  set +euf
  PATH=/usr/bin:/bin:$PATH
  while
    read -r -t 0.1 _
    (($? > 128))
  do
    # su stops itself when it sees its child stopped, which may be after the first signal.
    ((${#held[@]} == 0)) || kill -CONT "${held[@]}"
    held=()
    [[ -f $log ]] && size=$(wc -c <"$log") && ((size > limit)) || continue
    hold_writers
    # A cut would move the end from under a reader, so it gets to finish unless the flood goes on.
    if ((is_read && limit == MOST_BYTES)); then ((limit += size)); else cut_middle 64; limit=$MOST_BYTES; fi
    kill -CONT "${held[@]}"
  done
  # Short enough to be stored whole, so that the count in its note is the true one.
  ((dropped == 0)) || cut_middle 3
} >/dev/null 2>&1
