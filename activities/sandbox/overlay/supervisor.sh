# shellcheck shell=bash
# shellcheck disable=SC2154 # The caller sets `dir` and `cgroups`.
# Runs on the host, outlives the worker, and removes a sandbox that nobody else does.

# The record goes first, so that whoever sees a runner die finds the sandbox lost rather than broken.
remove_sandbox() {
  local cgroup tries
  rm -f -- "$dir/ready.json"
  for cgroup in "${cgroups[@]}"; do
    for ((tries = 0; tries < 500; tries++)); do
      [[ ! -d $cgroup ]] || rmdir -- "$cgroup" 2>/dev/null && break
      nap 0.01
    done
  done
  remove_folder "$dir"
}

# Runs the command after $2 until the time $1, or until process $2 is gone if one is given.
supervise() {
  local expires=$1 owner=$2 launcher now cgroup
  shift 2
  {
    (
      for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs" || exit 1; done
      exec "$@" 9<&-
    ) &
  } </dev/null >"$dir/log" 2>&1
  launcher=$!
  echo "$launcher" >"$dir/launcher"
  while printf -v now '%(%s)T' -1 && ((now < expires)) && [[ -d $dir ]]; do
    [[ -z $owner || -d /proc/$owner ]] || break
    [[ -e $dir/exit || -d /proc/$launcher ]] || { wait "$launcher"; echo $? >"$dir/exit"; }
    nap 1
  done
  # The number is a job's only while it is still this shell's child.
  [[ $(jobs -pr) == "$launcher" ]] && kill -KILL "$launcher"
  wait
  remove_sandbox
}
