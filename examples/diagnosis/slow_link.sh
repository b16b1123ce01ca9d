#!/bin/sh
# Run a command as two ranks, in two network namespaces joined by a rate-limited link. Needs root, ip and tc.
#
#     sh slow_link.sh 100mbit python faulty/communication_bound.py
#
# The namespaces have no names, so they and the link vanish with their last process, however that ends.
set -eu
[ "$1" = --inside ] || exec unshare --net sh "$0" --inside "$@"
rate=$2
shift 2

unshare --net sleep 3600 &
peer=$!
trap 'kill $peer' EXIT
while [ "$(readlink /proc/$peer/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add slow0 type veth peer name slow1 netns $peer

rank() {
    holder=$1 number=$2
    shift 2
    nsenter --net --target "$holder" sh -ec "
        ip link set lo up
        ip address add 10.77.0.$((number + 1))/24 dev slow$number
        ip link set slow$number up
        tc qdisc add dev slow$number root tbf rate $rate burst 64kb latency 100ms"
    RANK=$number WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=slow$number \
        OMP_NUM_THREADS=1 nsenter --net --target "$holder" "$@"
}
rank $peer 1 "$@" &
second=$!
rank $$ 0 "$@"
wait $second
