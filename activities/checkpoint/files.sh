# shellcheck shell=bash
# shellcheck disable=SC2154
# Lists, packs and unpacks all of a sandbox's files. See files.ts.
# The caller sets $root, where paths begin, and $lists, our own folder. Then it calls one function.

set -o pipefail
shopt -s extglob nullglob
export LC_ALL=C
unset TAR_OPTIONS POSIXLY_CORRECT
fail() { printf '%s\n' "$*" >&2 && exit 1; }
cd -- "$root" || exit 1

# The back end writes these, and they differ from one sandbox to the next.
NETWORK_FILES=(./etc/hosts ./etc/hostname ./etc/resolv.conf)
TAR=(--numeric-owner --xattrs)

# Sets `roots` to the file systems that are the sandbox's own, and `pruned` to the paths that are not.
survey() {
  local path options rest
  roots=(.) pruned=(./state ./config.json ./kept)
  [[ $root == / ]] || return 0
  pruned=(./proc ./sys ./dev ./.trialflow './.trialflow-*' "${NETWORK_FILES[@]}")
  while read -r _ _ _ _ path options rest; do
    # shellcheck disable=SC2059 # The kernel writes odd characters as octal escapes.
    printf -v path -- "${path//%/%%}"
    [[ $path == /dev/shm || $path != /?(@(proc|sys|dev|.trialflow*)?(/*)) ]] || continue
    if [[ -d $path && $options == rw* && ${rest#*- } != @(nfs|cifs|smb|ceph|lustre|fuse.)* ]]; then
      roots+=(".$path")
    else
      pruned+=(".$path")
    fi
  done </proc/self/mountinfo
}

# Prints "process PID UID ID NAME" for each that is not trialflow's. The id is the mark of the command that left it (see
# process-tree.sh), or its own for a daemon that has shed its marks, as su and sudo make them do. Any other has "-".
print_processes() {
  local own files file dir line name proc soft hard first_session
  own=$(ulimit -H -x)
  if [[ $root == / ]]; then
    files=(/proc/[0-9]*/limits)
    read -r -d '' line </proc/1/stat
    read -r _ _ _ first_session _ <<<"${line##*) }"
  else
    mapfile -t files < <(grep -l "^Max file locks  *1[0-9]*  *$own " /proc/[0-9]*/limits)
  fi
  for file in "${files[@]}"; do
    dir=${file%/*} line='' soft='' hard=''
    read -r -d '' line <"$dir/stat"
    name=${line#*\(} && name=${name%\)*}
    # shellcheck disable=SC2206 # The fields after the name are plain words.
    proc=(${line##*) })
    [[ $line && ${proc[0]} != Z ]] || continue
    read -r -d '' line <"$file"
    [[ $line =~ Max\ file\ locks\ +([^ ]+)\ +([^ ]+) ]] && soft=${BASH_REMATCH[1]} hard=${BASH_REMATCH[2]}
    if [[ $soft != 1??????????????? ]]; then
      soft=
      while IFS= read -r -d '' line; do [[ $line != TRIALFLOW_COMMAND=* ]] || soft=${line#*=}; done <"$dir/environ"
    fi
    if [[ $soft ]]; then [[ $soft != "$TRIALFLOW_COMMAND" ]]; else [[ $hard != "$own" || $own == unlimited ]]; fi || continue
    [[ $soft || ${proc[1]} != 1 || ${proc[3]} == "$first_session" ]] || soft=${dir##*/}@${proc[19]}
    read -r -d '' line <"$dir/status"
    [[ $line =~ $'\nUid:\t'([0-9]+) ]] && printf 'process %s %s %q %q\n' "${dir##*/}" "${BASH_REMATCH[1]}" "${soft:--}" "$name"
  done
  [[ $root == / ]] || return 0
  echo "network $(cat "${NETWORK_FILES[@]}" | cksum)"
  # A descriptor's link has the mode 300 if it writes, and 700 if it reads too.
  find /proc/[0-9]*/fd -type l -perm -u=w -lname '/*' -printf 'open %h %m .%l\n'
} 2>/dev/null

# Sets `fresh` to find's tests for what was written since the sandbox started.
since_start() {
  local line proc uptime now
  fresh=(-cnewer "$lists/../ready")
  if [[ $root == / ]]; then
    read -r -d '' line </proc/1/stat
    # shellcheck disable=SC2206
    proc=(${line##*) })
    read -r uptime _ </proc/uptime
    now=$(($(date +%s%2N) - 10#${uptime/./} + proc[19] - 2))
    fresh=(-newerct "@${now:0:-2}.${now: -2}")
  fi
  fresh+=(! -path './.trialflow/*' ! -path './state/*')
}

# Makes the list $1, with the folders after $4 as well. Its .changes gets what differs from the list $2, whose checksum must be $3:
# old records, and new ones after a tab. With $4 instead, it gets what is `since_start`.
list() {
  local new=$lists/$1 old=${2:+$lists/$2} roots pruned tests=() fresh=() path stale=() processes
  [[ $(find --version) == *GNU* && $(tar --version) == *GNU* ]] 2>/dev/null && comm -z /dev/null /dev/null 2>/dev/null ||
    fail "the image lacks GNU's find, tar or coreutils (8.25 or later)"
  # Without these the layer after this one could not be unpacked.
  hash cat mkfifo rm xargs || exit 1
  [[ ! -f $lists ]] || fail 'checkpoints were given up, to keep the sandbox within its storage'
  [[ -d $lists ]] || mkdir -m 700 -- "$lists" || exit 1
  for path in "$lists"/*; do [[ $path == "$old" ]] || stale+=("$path"); done
  ((${#stale[@]} == 0)) || rm -rf -- "${stale[@]}"
  [[ -z $old || (-f $old && $(cksum <"$old") == "$3") ]] || fail "a command has changed or removed trialflow's list of the files"
  : >"$lists/began"

  # Before the files, so that a process which ends between the two has been seen.
  processes=$(print_processes)
  survey
  for path in "${@:5}"; do [[ ! -d $path ]] || roots+=("$path"); done
  for path in "${pruned[@]}"; do tests+=(-path "$path" -o); done
  if [[ $4 ]]; then
    since_start
    fresh+=(-fprintf "$new.changes" '\t%y %n i%i %k %m %U:%G - - %p\0')
  fi
  # A folder's size and links say nothing of its own. The inode tells twins apart when their folders swap names.
  find "${roots[@]}" -mindepth 1 -xdev -ignore_readdir_race \( "${tests[@]}" -type s \) -prune -o \
    \( -type d -printf 'd 1 i0 0 %m %U:%G %T@ %C@ %p\0' -o -printf '%y %n i%i %k %m %U:%G %T@ %s,%C@ %p\0' \) "${fresh[@]}" \
    2>"$new.errors" | sort -zu --parallel=1 -S 16M -T "$lists" >"$new"
  case ${PIPESTATUS[*]} in
    '0 0') ;;
    '1 0') [[ -s $new.errors ]] && ! grep -v -m 1 'No such file' "$new.errors" >&2 || exit 1 ;;
    *) fail 'the files cannot be listed' ;;
  esac
  [[ -z $old ]] || comm -z -3 "$old" "$new" >"$new.changes" || exit 1
  [[ ! -s $new.changes ]] || echo changed
  printf '%s\nsum %s\n' "$processes" "$(cksum <"$new")"
  # File times advance in ticks. A write in the same tick as the last one would go unseen.
  until : >"$lists/ended" && [[ $lists/ended -nt $lists/began ]]; do sleep 0.002 || exit 1; done
}

# Puts in its .changes the records of list $1 that have one of the inodes in $lists/inodes.
other_names() {
  grep -azF -f "$lists/inodes" "$lists/$1" >"$lists/$1.changes" || (($? == 1))
}

# Puts in the .changes of list $1 each folder of $lists/folders, with a slash, and what it holds.
names() {
  local folder
  shopt -s dotglob
  while IFS= read -r -d '' folder; do printf '%s\0' "$folder/" "$folder"/*; done <"$lists/folders" >"$lists/$1.changes"
}

# Prints an archive of the paths in $lists/paths, then $1 and a status. A file may change or vanish under a process of the image's.
pack() {
  local status=0
  tar -cf - -b 1 "${TAR[@]}" --format=posix --pax-option=delete=atime,delete=ctime --sparse --ignore-failed-read \
    --no-recursion --no-unquote --null -T "$lists/paths" 2>"$lists/errors" || status=$(($? > 1))
  ! grep -qE 'Permission denied|Input/output error' "$lists/errors" || status=1
  printf %s "$1$status"
}

remove() {
  [[ -z $1 ]] || { xargs -0 -r rm -rf -- <"$1" && rm -- "$1"; }
}

# Removes the paths in file $1, and unpacks the archive $2. Either may be absent.
unpack() {
  [[ $2 ]] || { remove "$1"; return; }
  mkfifo -- "$2.pipe" || exit 1
  tar -xpBf "$2.pipe" "${TAR[@]}" --xattrs-include={'user.*',security.capability,'system.posix_acl_*'} \
    --delay-directory-restore --warning=no-timestamp &
  # The pipe opens once tar is running. By then its libraries can go, as they do in an upgrade.
  { remove "$1" && cat -- "$2"; } >"$2.pipe" && wait $! && rm -- "$2" "$2.pipe"
}

# Unpacking replaces a file, and a service would go on writing to the one that has gone. So those in file $1 get a second name.
hold() {
  local path
  while IFS= read -r -d '' path; do [[ ! -f $path ]] || ln -f -- "$path" "$path.trialflow-held" || exit 1; done <"$1"
}

# Gives each of those the content of what has replaced it, and its place back.
put_back() {
  local path held
  while IFS= read -r -d '' path; do
    held=$path.trialflow-held
    if [[ -f $held && -f $path && ! -L $path && ! $path -ef $held ]]; then
      cp -p -- "$path" "$held" && mv -f -- "$held" "$path" || exit 1
    elif [[ -f $held ]]; then
      rm -- "$held"
    fi
  done <"$1"
}

# A file takes the folder's place, so that no later turn begins anew.
give_up() {
  rm -rf -- "$lists"
  : >"$lists"
}
