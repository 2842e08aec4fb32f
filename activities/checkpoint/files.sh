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

# Prints "alive ID WHAT" for what would not come back with the files: each process that a command has left (see
# process-tree.sh for the marks), and each daemon that has shed its marks, as su and sudo make them do.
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
    if [[ $soft ]]; then
      [[ $soft == "$TRIALFLOW_COMMAND" ]] || printf 'alive %q its process %q was running\n' "$soft" "$name"
    elif [[ ${proc[1]} == 1 && ${proc[3]} != "$first_session" && $hard != "$own" ]]; then
      printf 'alive %s its process %q was running\n' "${dir##*/}@${proc[19]}" "$name"
    fi
  done
  [[ $root == / ]] || return 0
  line=$(cat "${NETWORK_FILES[@]}" | cksum)
  echo "alive ${line%% *} /etc/hosts, /etc/hostname or /etc/resolv.conf had changed"
  # Signs of a service whose files cannot be put back under it: who runs a process, and what is open to read and write.
  grep -h '^Uid:' /proc/[0-9]*/status
  find /proc/[0-9]*/fd -type l -perm -u=rw -lname '/*' -printf 'open .%l\n'
} 2>/dev/null

# Sets `fresh` to find's tests for what was written since the sandbox started, less the state of the image's own services.
since_start() {
  local line proc uptime now path
  fresh=(-cnewer "$lists/../ready")
  if [[ $root == / ]]; then
    read -r -d '' line </proc/1/stat
    # shellcheck disable=SC2206
    proc=(${line##*) })
    read -r uptime _ </proc/uptime
    now=$(($(date +%s%2N) - 10#${uptime/./} + proc[19] - 2))
    fresh=(-newerct "@${now:0:-2}.${now: -2}")
  fi
  for path in ./{.trialflow,state,run,dev,var/{lib,log,run,lock}}/'*' "$@"; do fresh+=(! -path "$path"); done
}

# Makes the list $1, with the folders after $4 as well. $lists/changes gets what differs from the list $2, whose checksum must be $3:
# old records, and new ones after a tab. Without $2 it gets what is `since_start`, less the pattern $4.
list() {
  local new=$lists/$1 old=${2:+$lists/$2} roots pruned tests=() fresh=() path stale=()
  [[ $(find --version) == *GNU* && $(tar --version) == *GNU* ]] 2>/dev/null && comm -z /dev/null /dev/null 2>/dev/null ||
    fail "the image lacks GNU's find, tar or coreutils (8.25 or later)"
  [[ ! -f $lists ]] || fail 'checkpoints were given up, to keep the sandbox within its storage'
  [[ -d $lists ]] || mkdir -m 700 -- "$lists" || exit 1
  for path in "$lists"/*; do [[ $path == "$old" ]] || stale+=("$path"); done
  ((${#stale[@]} == 0)) || rm -rf -- "${stale[@]}"
  [[ -z $old || (-f $old && $(cksum <"$old") == "$3") ]] || fail "a command has changed or removed trialflow's list of the files"
  : >"$lists/began"

  # Before the files, so that a process which ends between the two has been seen.
  print_processes
  survey
  for path in "${@:5}"; do [[ ! -d $path ]] || roots+=("$path"); done
  for path in "${pruned[@]}"; do tests+=(-path "$path" -o); done
  if [[ -z $old ]]; then
    since_start ${4:+"$4"}
    fresh+=(-fprintf "$lists/changes" '\t%y %n i%i %k %m %U:%G - - %p\0')
  fi
  # A folder's size and links say nothing of its own. The inode tells twins apart when their folders swap names.
  find "${roots[@]}" -mindepth 1 -xdev -ignore_readdir_race \( "${tests[@]}" -type s \) -prune -o \
    \( -type d -printf 'd 1 i0 0 %m %U:%G %T@ %C@ %p\0' -o -printf '%y %n i%i %k %m %U:%G %T@ %s,%C@ %p\0' \) "${fresh[@]}" \
    2>"$lists/errors" | sort -zu --parallel=1 -S 16M -T "$lists" >"$new"
  case ${PIPESTATUS[*]} in
    '0 0') ;;
    '1 0') [[ -s $lists/errors ]] && ! grep -v -m 1 'No such file' "$lists/errors" >&2 || exit 1 ;;
    *) fail 'the files cannot be listed' ;;
  esac
  [[ -z $old ]] || comm -z -3 "$old" "$new" >"$lists/changes" || exit 1
  [[ ! -s $lists/changes ]] || echo changed
  echo "sum $(cksum <"$new")"
  # File times advance in ticks. A write in the same tick as the last one would go unseen.
  until : >"$lists/ended" && [[ $lists/ended -nt $lists/began ]]; do sleep 0.002 || exit 1; done
}

# Puts in $lists/changes the records of list $1 that have one of the inodes in $lists/inodes.
other_names() {
  grep -azF -f "$lists/inodes" "$lists/$1" >"$lists/changes"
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

# A file takes the folder's place, so that no later turn begins anew.
give_up() {
  rm -rf -- "$lists"
  : >"$lists"
}
