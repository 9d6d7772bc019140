#!/usr/bin/env bash
# Starts Slurm, submits launch/slurm.sh with the arguments, preempts it once, and waits for its end.
# Run in new network, mount, UTS and PID namespaces, from an empty folder.
set -eu
hostname node
ip link set lo up
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near
ip link set near up
ip link set far up
printf '127.0.0.1 localhost\n192.0.2.1 node\n' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
mkdir -p /run/munge state spool

mungekey --create --keyfile "$PWD/key"
munged --force --key-file "$PWD/key" --log-file "$PWD/munge.log" --seed-file "$PWD/seed"
export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,requeue_delay=1
SlurmdParameters=config_overrides
NodeName=node CPUs=2
PartitionName=all Nodes=node Default=YES State=UP
END
slurmctld
slurmd

job=$(sbatch --parsable --ntasks-per-node 2 --output job.log "$(dirname "$0")/../../launch/slurm.sh" "$@")
state() { squeue --noheader --jobs "$job" --states all --format %T; }
until grep -qs 'step 1/' job.log || [[ $(state) == FAILED ]]; do sleep 0.05; done
scancel --signal TERM "$job.0"  # what --signal does before the time limit
until [[ $(state) == @(COMPLETED|FAILED) ]]; do sleep 1; done
scontrol show job "$job"
cat job.log
