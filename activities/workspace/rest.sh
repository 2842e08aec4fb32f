# shellcheck shell=bash
# shellcheck disable=SC2154
# The changes to the workspace that a patch cannot hold. See rest.ts and common.sh. It needs GNU's find and tar.

# A record has a type ("e" for an empty folder), a mode, an owner, a count of links, kilobytes on disk, a version and a path.
list_all() {
  find . -name .git -prune -o -type d \( -empty -printf e -o -printf d \) -printf ' %m %U:%G 1 0 - %p\0' -o \
    -printf '%y %m %U:%G %n %k %s,%T@,%C@ %p\0' 2>/dev/null
}

list_start() {
  enter
  list_all >"$GIT_DIR/listing"
  echo unchanged
}

# Gives our own owner, the records that only the start has, an empty field, and those that only the end has.
list_changes() {
  local start=$GIT_DIR/listing end=$out.end
  enter
  [[ -s $start ]] || fail 'the start was not listed'
  list_all >"$end"
  [[ -s $end ]] || fail 'the end cannot be listed'
  {
    printf '%s\0' "$UID:$(id -g)"
    sort -z -S 16M -T "$state" "$start" "$end" "$end" | uniq -zu && printf '\0' &&
      sort -z -S 16M -T "$state" "$start" "$start" "$end" | uniq -zu
  } >"$out"
}

# Gives an archive of the paths in file $1, of at most $2 MiB. Status 1 is for a file that changed while it was read.
pack() {
  enter
  ulimit -f $(($2 * 1024))
  tar -cf "$out" --format=posix --sparse --numeric-owner --ignore-failed-read --no-recursion --no-unquote --null -T "$1"
  (($? <= 1))
}

remove() {
  enter
  with_paths rm -rf -- <"$1"
  echo unchanged
}

# The archive is the policy's. Unpacked in place, it could write outside the workspace through a link that the patch made.
unpack() {
  enter
  mkdir "$out.files" && tar -xpf "$1" --numeric-owner -C "$out.files" || exit 1
  # An entry that cannot be placed, such as one on a read-only mount, does not cost the others.
  cp -a --remove-destination "$out.files/." .
  rm -rf -- "$1" "$out.files"
  echo unchanged
}
