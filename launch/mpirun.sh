#!/usr/bin/env bash
# launch/mpirun.sh node1,node2 run.yaml [key=value ...]
#
# For Open MPI. Each host in the list gets one process; name a host twice for two. Ropewalk's
# environment must be active here, and at the same path on every host.
set -u
hosts=${1:?name the hosts, as in node1,node2}
shift

export ROPEWALK_COORDINATOR=${ROPEWALK_COORDINATOR:-${hosts%%[,:]*}:29500}
passed=()
for name in $(compgen -e); do
    [[ $name =~ ^(ROPEWALK|JAX|XLA|NCCL|HF)_ ]] && passed+=(-x "$name")
done

# mpirun kills its processes a second after SIGTERM or Ctrl-C, too soon to save; SIGUSR1 it passes on.
setsid mpirun --host "$hosts" --bind-to none "${passed[@]}" "$(command -v ropewalk)" train "$@" &
job=$!
trap 'kill -USR1 "$job"' INT TERM
while true; do
    wait "$job"
    status=$?
    kill -0 "$job" 2>/dev/null || exit "$status"
done
