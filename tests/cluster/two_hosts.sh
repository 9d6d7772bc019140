#!/usr/bin/env bash
# Runs `ropewalk train` on two hosts that have one cable between them, and each a cache of its own.
# Run in new network, mount and PID namespaces, from an empty folder.
set -eu
mount -t tmpfs none /run
ip link add end0 type veth peer name end1
for n in 0 1; do
    ip netns add "host$n"
    ip link set "end$n" netns "host$n"
    ip -n "host$n" address add "192.0.2.1$n/24" dev "end$n"
    ip -n "host$n" link set "end$n" up
    ip -n "host$n" link set lo up
done
export ROPEWALK_COORDINATOR=192.0.2.10:29500 ROPEWALK_PROCESSES=2
ROPEWALK_PROCESS=1 ROPEWALK_CACHE=cache1 ip netns exec host1 ropewalk train "$@" &
ROPEWALK_PROCESS=0 ROPEWALK_CACHE=cache0 ip netns exec host0 ropewalk train "$@"
wait $!
ip netns exec host0 cat /sys/class/net/end0/statistics/rx_bytes
