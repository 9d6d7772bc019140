#!/usr/bin/env bash
# sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh run.yaml [key=value ...]
#
# Submit it with Ropewalk's environment active. Before the time limit, and on preemption, the job
# saves and goes back into the queue. Raise the 300 seconds if a step and a save take longer.
#SBATCH --job-name=ropewalk
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
export ROPEWALK_JOB=$SLURM_JOB_ID  # so that a requeue does not repeat --from-step

# Only scancel, and a requeue by Slurm itself, signal this shell. It stays while the tasks save.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# The processes end one another, so --kill-on-bad-exit would only hide their status.
srun --label --kill-on-bad-exit=0 --cpu-bind=none ropewalk train "$@"
status=$?

if ((status == 128 + 15)) && ! $ended_by_slurm; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
