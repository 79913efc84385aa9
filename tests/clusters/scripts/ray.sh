#!/bin/bash
# A Ray cluster on the nodes of hosts.sh: head on node1, 8 CPUs and 4 made-up GPUs a node. Needs root, and `ray` on PATH.
#
#   ray.sh install       nothing beyond the nodes: Ray comes from pip
#   ray.sh up            start both nodes and wait until they are there
#   ray.sh down          stop it, remove its state
#   ray.sh exec CMD...   run CMD on node1, with RAY_ADDRESS set
#   ray.sh add           start a further Ray node on node2, with 2 CPUs and the resource `extra`
#   ray.sh remove        kill that one
#
# Ray's nodes each have a disk of their own at $CLUSTER_DIR/ray/private, and do not see what others put there.
# Their /proc/meminfo is the file $CLUSTER_DIR/ray/meminfo-NAME, so a test can make Ray see a node without free memory.
# State and logs: $CLUSTER_DIR/ray, by default under ${TMPDIR:-/tmp}/test-cluster.
service=ray
# shellcheck source=common.sh
source "$(dirname "$(realpath "$0")")/common.sh"
export RAY_ADDRESS=10.77.0.1:6379 RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_TOKEN_PATH=$dir/token

cluster_install() { :; }

start_node() { # NAME NUMBER OPTION...
    sed -E 's/^(MemTotal:).*/\1 4000000 kB/; s/^(MemAvailable:|MemFree:).*/\1 3000000 kB/' /proc/meminfo >"$dir/meminfo-$1"
    # shellcheck disable=SC2016
    start_daemon "ray-$1" "node$2" HOME="$dir" PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 TEST_NODE="$dir/$1" \
        RAY_AUTH_TOKEN_PATH="$RAY_AUTH_TOKEN_PATH" \
        sh -c 'mount -t tmpfs none "$0" && mount --bind "$1" /proc/meminfo && shift && exec "$@"' \
        "$dir/private" "$dir/meminfo-$1" \
        "$(command -v ray)" start --block --node-ip-address "10.77.0.$2" \
        --num-cpus 8 --num-gpus 4 --object-store-memory 200000000 "${@:3}"
}

cluster_start() {
    # Without this file in its home, Ray's head asks cloud metadata addresses where it runs, even with statistics off.
    echo 'max_workers: 1' >"$dir/ray_bootstrap_config.yaml"
    (umask 077; od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$RAY_AUTH_TOKEN_PATH")
    mkdir "$dir/private"
    start_node node1 1 --head --port 6379 --include-dashboard=false --disable-usage-stats --temp-dir "$dir/tmp"
    wait_for 60 grep -q 'runtime started' "$dir/ray-node1.log" || die "see $dir/ray-node1.log"
    start_node node2 2 --address "$RAY_ADDRESS"
}

cluster_ready() { grep -qs 'runtime started' "$dir/ray-node2.log"; }

# Not `ray stop`, which ends every Ray process on the machine by name.
cluster_stop() {
    stop_daemons ray-extra ray-node2 ray-node1
    stop_by_variable "RAY_AUTH_TOKEN_PATH=$RAY_AUTH_TOKEN_PATH"
}

case ${1:-} in
    add)
        start_node extra 2 --address "$RAY_ADDRESS" --num-cpus 2 --num-gpus 0 --resources '{"extra": 2}'
        wait_for 60 grep -q 'runtime started' "$dir/ray-extra.log" || die "see $dir/ray-extra.log" ;;
    remove)
        stop_by_variable "TEST_NODE=$dir/extra" KILL
        rm -f "$dir/ray-extra.pid" ;;
    *) dispatch "$@" ;;
esac
