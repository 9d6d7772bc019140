#!/usr/bin/env bash
# launch/tpu.sh ZONE TPU[,TPU...] run.yaml [key=value ...]
#
# Installs this clone's last commit on every worker of existing Cloud TPU VMs, and starts the job in
# the background. Name each slice of a multislice job. The run folder and the data must be on gs://.
# Each worker logs to ~/ropewalk.log. Run it again to resume. DRY_RUN=1 only prints the commands.
set -euo pipefail
zone=${1:?name the zone} names=${2:?name the TPU} config=${3:?name a run file}
shift 3

staging=$(mktemp -d)
trap 'rm -r "$staging"' EXIT
git -C "$(dirname "$0")/.." archive --output "$staging/ropewalk.tar" HEAD
cp -- "$config" "$staging/run.yaml"

install='mkdir -p ropewalk && tar -xf ropewalk.tar -C ropewalk && make -C ropewalk install EXTRA=tpu'
start="ROPEWALK_CLUSTER=gcetpu nohup ropewalk/.venv/bin/ropewalk train run.yaml ${*@Q}"
start+=' </dev/null >>ropewalk.log 2>&1 &'

on_workers() {
    ${DRY_RUN:+echo} gcloud compute tpus tpu-vm "$@" --zone "$zone" --worker all
}

IFS=, read -ra slices <<<"$names"
for slice in "${slices[@]}"; do
    on_workers scp "$staging/ropewalk.tar" "$staging/run.yaml" "$slice:"
    on_workers ssh "$slice" --command "$install"
done
for slice in "${slices[@]}"; do
    on_workers ssh "$slice" --command "$start"
done
