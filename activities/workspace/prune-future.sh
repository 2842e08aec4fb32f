# shellcheck shell=bash
# Leaves each repository of the workspace around $1 with what its HEAD and index can reach, and nothing else.
# The objects are copied to a new store, because `git gc` spares kept packs, other worktrees and borrowed stores.

set -eo pipefail
unset "${!GIT_@}"
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1 LC_ALL=C

prune() (
  export GIT_DIR=$1
  own=$(git rev-parse --absolute-git-dir)
  common=$(cd -- "$(git rev-parse --git-common-dir)" && pwd -P)
  past=
  if git rev-parse --quiet --verify HEAD >/dev/null; then past=$(git for-each-ref --merged HEAD --format='%(refname)'); fi
  git for-each-ref --format='%(refname)' | { grep -vxFf <(echo "$past") || :; } |
    while read -r ref; do printf 'option no-deref\ndelete %s\n' "$ref"; done | git update-ref --stdin

  rm -rf -- "$common/kept" && mkdir -p -- "$common"/kept/{pack,info}
  git rev-list --objects --missing=allow-any --single-worktree --all --indexed-objects |
    git pack-objects --quiet --window=0 "$common/kept/pack/pack" >/dev/null
  rm -rf -- "$common/objects" && mv -- "$common/kept" "$common/objects"

  for dir in "$own" "$common"; do
    rm -rf -- "$dir"/{logs,lost-found,rr-cache,info/refs,ORIG_HEAD,FETCH_HEAD,AUTO_MERGE,COMMIT_EDITMSG}
  done
  for dir in "$common"/worktrees/*; do [[ $dir == "$own" ]] || rm -rf -- "$dir"; done
  chown -R -h -- "$(stat -c %u:%g -- "$common")" "$common"
)

prune_all() {
  local root found repository
  cd -P -- "$1"
  root=$PWD
  until [[ -z $root || -e $root/.git ]]; do root=${root%/*}; done
  found=$(find "${root:-$PWD}" -xdev -name .git -prune)
  [[ $found ]] || return 0
  hash git 2>/dev/null || { echo 'the image has a repository, but no git' && exit 1; }
  while IFS= read -r repository; do prune "$repository"; done <<<"$found"
}
