# shellcheck shell=bash
# shellcheck disable=SC2154
# Comes before each of this folder's scripts. They use a git directory of our own, which the agent's repository, config and `git gc` cannot touch.
# The caller sets $state and $out, and calls one function. Its result goes to the file $out, and why it failed to the output.

set -o pipefail
# A file that shrinks under git can crash it, and the core would land in the workspace.
ulimit -c 0
fail() { printf '%s\n' "$*" >&2 && exit 1; }
hash git 2>/dev/null || fail 'the image has no git'

ceiling=${GIT_CEILING_DIRECTORIES-}
unset "${!GIT_@}"
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null GIT_LITERAL_PATHSPECS=1 LC_ALL=C
export GIT_DIR=$state/git HOME=$state/git XDG_CONFIG_HOME=$state/git GIT_INDEX_FILE=$out.index
turns=$state/turns

enter() {
  IFS= read -r -d '' GIT_WORK_TREE <"$GIT_DIR/workspace" || fail "trialflow's git directory is gone"
  # A workspace that the agent removed has lost every file. That is work to judge, and not a fault.
  [[ -d $GIT_WORK_TREE ]] || { GIT_WORK_TREE=$GIT_DIR/empty && mkdir -p "$GIT_WORK_TREE"; }
  export GIT_WORK_TREE
  cd -- "$GIT_WORK_TREE" || exit 1
}

# What credit needs is kept apart, in $turns. It reads the baseline's objects, and nothing else reads its own.
use_turns() {
  [[ ! -f $turns ]] || fail "the turns' snapshots were given up, to keep the sandbox within its storage"
  if [[ ! -f $turns/objects/info/alternates ]]; then
    mkdir -p "$turns/objects/info" && echo ../../git/objects >"$turns/objects/info/alternates" || exit 1
  fi
  export GIT_OBJECT_DIRECTORY=$turns/objects
}

# Runs a command with the NUL-terminated paths of the input as further arguments. Not every image has xargs.
with_paths() {
  local paths=() path
  while IFS= read -r -d '' path; do
    paths+=("$path")
    ((${#paths[@]} < 200)) || { "$@" "${paths[@]}" </dev/null && paths=(); } || return 1
  done
  ((${#paths[@]} == 0)) || "$@" "${paths[@]}" </dev/null
}
