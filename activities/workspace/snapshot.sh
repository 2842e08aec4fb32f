# shellcheck shell=bash
# shellcheck disable=SC2154
# Makes git trees of the workspace. See common.sh.

# Larger files are streamed, so that git needs little of the sandbox's memory.
STREAM=(-c core.bigFileThreshold=1m)

# Finds the workspace's `repositories`, its files over $1 bytes (`large`), and the rule files that git would hang on (`odd`).
survey() {
  local path sized=()
  repositories=() large=() odd=()
  [[ -z $1 ]] || sized=(-o -type f -size "+$1c" -print0)
  if hash find; then
    find . -name .git -prune -print0 -o \
      \( -name .gitignore -o -name .gitattributes \) ! -type d \( ! -type f -o -size +16384k \) -print0 "${sized[@]}"
  else
    (shopt -s globstar dotglob && printf '%s\0' ./**/.git)
  fi >"$out.found" 2>/dev/null
  while IFS= read -r -d '' path; do
    case $path in
      */.git) repositories+=("${path%.git}") ;;
      */.gitignore | */.gitattributes) [[ -L $path && (-f $path || ! -e $path) ]] || odd+=("$path") ;;
      *) large+=("${path#./}") ;;
    esac
  done <"$out.found"
}

# Git cannot be told to pass over a rule file, so the odd ones have another name while it works. They count as `large`.
set_odd_aside() {
  local path
  trap 'for path in "${odd[@]}"; do mv -- "$path.trialflow-aside" "$path"; done' EXIT
  for path in "${odd[@]}"; do mv -- "$path" "$path.trialflow-aside" && large+=("${path#./}"); done
}

# Runs ls-files on the index of the repository in folder $1. Its config can run programs, so that is read only for an index that needs it.
tracked_by() {
  local dir=$PWD/$1.git link
  if [[ -f $dir ]]; then
    read -r -d '' -n 4096 link <"$dir"
    link=${link%%$'\n'*} && dir=${link#gitdir: }
    [[ $dir == /* ]] || dir=$PWD/$1$dir
  fi
  [[ -f $dir/index ]] || return 0
  GIT_INDEX_FILE=$dir/index git ls-files -z "${@:2}" && return 0
  [[ -f $dir/HEAD && -f $dir/config ]] && GIT_INDEX_FILE=$dir/index git -c core.fsmonitor= --git-dir="$dir" ls-files -z "${@:2}"
  return 0
} 2>/dev/null

IGNORED=(--cached --ignored --exclude-standard)

# Lists what is work even if a rule ignores it: what tree $1 holds, what any repository tracks, and what a regrade's patch brought.
kept_paths() {
  local repository path
  if [[ $1 ]]; then
    GIT_INDEX_FILE=$out.kept git read-tree "$1" && GIT_INDEX_FILE=$out.kept git ls-files -z "${IGNORED[@]}" || return 1
  fi
  for repository in "${repositories[@]}"; do
    [[ $repository != ./ ]] || { tracked_by ./ "${IGNORED[@]}" && continue; }
    tracked_by "$repository" | while IFS= read -r -d '' path; do printf '%s\0' "${repository#./}$path"; done
  done
  [[ ! -f $GIT_DIR/applied ]] || cat "$GIT_DIR/applied"
}

# Passes on the paths that are files or links, are not `large`, and are not behind a link.
only_storable() {
  local path other
  while IFS= read -r -d '' path; do
    [[ -f $path || -L $path ]] || continue
    for other in "${large[@]}"; do [[ $other != "$path" ]] || continue 2; done
    other=$path
    while [[ $other == */* ]]; do other=${other%/*} && [[ ! -L $other ]] || continue 2; done
    printf '%s\0' "$path"
  done
}

# Lists the files that no rule ignores, less the `large`. Git passes over a path that the index has,
# and takes a repository for a plain folder once the index has an entry inside it.
unignored_paths() (
  export GIT_INDEX_FILE=$out.passed
  local path passed=("${large[@]}") empty
  for path in "${repositories[@]}"; do [[ $path == ./ ]] || passed+=("${path#./}.trialflow-placeholder"); done
  if ((${#passed[@]} > 0)); then
    empty=$(git hash-object --stdin </dev/null)
    printf "100644 $empty\\t%s\\0" "${passed[@]}" | git update-index -z --index-info
  fi
  git ls-files -z --others --exclude-standard --exclude='*.trialflow-aside'
)

store() {
  git "${STREAM[@]}" update-index -z --add --remove --replace --stdin && return 0
  (($? != 128 + 25)) || exit 1
  rm -f -- "$GIT_INDEX_FILE.lock"
  return 1
} 2>/dev/null

# Git gives up on a whole list if one file changes under it. This finds that file, and takes whatever a plain read gives.
store_by_halves() {
  local object mode=100644
  printf '%s\0' "$@" >"$out.half"
  store <"$out.half" && return 0
  if (($# > 1)); then
    store_by_halves "${@:1:$#/2}" && store_by_halves "${@:$#/2+1}"
  elif [[ -f $1 && ! -L $1 ]] && head -c "${max_bytes:-1000000000}" 2>/dev/null <"$1" >"$out.copy"; then
    [[ ! -x $1 ]] || mode=100755
    object=$(git "${STREAM[@]}" hash-object -w --no-filters "$out.copy") || return 1
    printf '%s %s\t%s\0' "$mode" "$object" "$1" | git update-index -z --index-info
  fi
}

# After a survey, makes the index anew by reading every file. The `large` stay as they are in tree $1.
capture() {
  local paths=() path
  rm -f -- "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
  if [[ $1 ]] && ((${#large[@]} > 0)); then
    printf '%s\0' "${large[@]}" | with_paths git ls-tree -r -z "$1" -- | git update-index -z --index-info || exit 1
  fi
  { unignored_paths && kept_paths "$1" | only_storable; } >"$out.paths" || exit 1
  store <"$out.paths" && return 0
  while IFS= read -r -d '' path; do paths+=("$path"); done <"$out.paths"
  store_by_halves "${paths[@]}" || exit 1
}

# Git reads the newest files once more as it saves the index, and crashes if one shrinks. Away from the files it cannot.
write_tree() {
  git "${STREAM[@]}" write-tree >"$out" && return 0
  rm -f -- "$GIT_INDEX_FILE.lock"
  mkdir -p "$GIT_DIR/empty" && cp -- "$GIT_INDEX_FILE" "$out.tree" &&
    (cd "$GIT_DIR/empty" && GIT_WORK_TREE=$PWD GIT_INDEX_FILE=$out.tree git write-tree >"$out")
}

# Gives the index's tree, and the paths changed since tree $1.
conclude() {
  local tree
  write_tree && read -r tree <"$out" || exit 1
  git diff-tree -r -z --no-renames --name-only "$1" "$tree" >>"$out"
}

# The workspace is the git root of the working directory $1, else that directory. Gives its tree, and the kilobytes that this takes.
baseline() {
  local root
  cd -P -- "$1" || exit 1
  root=$PWD
  until [[ -z $root || $root == "$ceiling" || -e $root/.git ]]; do root=${root%/*}; done
  [[ $root && $root != "$ceiling" ]] || root=$PWD
  [[ $root != / ]] || fail 'the working directory is /, so there is no workspace; set WORKDIR or environment.workdir'

  git init --quiet --bare --template= && mkdir -p "$GIT_DIR/info" || exit 1
  printf '[core]\nbare = false\ncompression = 0\nprotectNTFS = false\n[gc]\nauto = 0\n' >>"$GIT_DIR/config"
  # Files are stored byte for byte, whatever the workspace's own attributes say.
  echo '* -text -filter -ident -working-tree-encoding !eol !diff' >"$GIT_DIR/info/attributes"
  printf '%s\0' "$root" >"$GIT_DIR/workspace"
  enter
  if [[ -e .git ]]; then cat "$(git --git-dir=.git rev-parse --git-path info/exclude)" >"$GIT_DIR/info/exclude"; fi 2>/dev/null
  GIT_INDEX_FILE=$GIT_DIR/index
  survey ''
  set_odd_aside
  capture ''
  write_tree || exit 1
  du -sk "$GIT_DIR" >>"$out" 2>/dev/null || :
}

# The workspace at the end, from the baseline $1 and the files alone. Those over $2 bytes stay as they were at the start,
# and with $3 so do those that were over it then. After an empty field come those of them that have been written or removed.
final() {
  local max_bytes=$2 entry path fields
  enter
  ulimit -f $((512 * 1024))
  survey "$max_bytes"
  set_odd_aside
  if [[ $3 ]]; then
    git ls-tree -r -l -z "$1" >"$out.sizes" || exit 1
    while IFS= read -r -d '' entry; do
      # shellcheck disable=SC2206 # The fields before the path are plain words.
      fields=(${entry%%$'\t'*})
      ((fields[3] <= max_bytes)) || large+=("${entry#*$'\t'}")
    done <"$out.sizes"
  fi
  capture "$1"
  conclude "$1" || exit 1
  printf '\0' >>"$out"
  for path in "${large[@]}"; do [[ -e $path && $path -ot $GIT_DIR/workspace ]] || printf '%s\0' "$path"; done >>"$out"
}

# Brings the turns' index up to date, trusting sizes and times. Sets `added` if that may have changed it.
add_all() {
  git "${STREAM[@]}" add --all --verbose >"$turns/added" 2>"$turns/errors" || return 1
  [[ ! -s $turns/errors || $(<"$turns/errors") != *'embedded git repository'* ]] || return 1
  [[ ! -s $turns/added ]] || added=yes
  if [[ -e .git && ! $turns/tracked -nt .git/index || -f .git ]]; then tracked_by ./ "${IGNORED[@]}" >"$turns/tracked"; fi
  [[ -s $turns/tracked ]] || return 0
  added=maybe
  only_storable <"$turns/tracked" | store
}

# Gives the tree and the paths changed since tree $1, or prints "unchanged". With $2, a limit as in `final`, it looks before it leaps.
turn() {
  local max_bytes=$2 added=$2 packs
  enter
  GIT_INDEX_FILE=$turns/index
  [[ -f $turns/index ]] || { cp -p "$GIT_DIR/index" "$turns/index" 2>/dev/null; added=maybe; }
  ulimit -f $((256 * 1024))
  if [[ $max_bytes ]]; then
    rm -f "$turns/index.lock" "$turns"/objects/pack/tmp_*
    survey "$max_bytes"
    ((${#odd[@]} == 0)) || fail "${odd[0]#./} is not a file that git can read"
    [[ ${#large[@]} == 0 && ${repositories[*]:-./} == ./ ]] && add_all || capture "$1"
  else
    add_all || exit 1
  fi
  [[ $added ]] || { echo unchanged && return; }
  packs=("$turns"/objects/pack/*.pack)
  if [[ -e ${packs[0]} ]] && packs=$(du -sk "$turns") && ((${packs%%[!0-9]*} > 512 * 1024)); then
    fail "the turns' snapshots have outgrown 512 MiB"
  fi
  conclude "$1"
}

# A file takes the folder's place, so that no later turn begins anew.
give_up_turns() {
  [[ ! -d $turns ]] || mv "$turns" "$out.turns"
  : >"$turns"
  rm -rf "$out.turns"
  echo unchanged
}
