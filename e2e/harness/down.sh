#!/bin/bash
# Ends each node's pid 1 (the kernel then ends its other processes and drops its mounts), and removes
# the cgroups, network namespaces and files that the cluster recorded as its own.
source "$(dirname "$0")/settings.sh"
[ -d "$STATE" ] || exit 0

# A recorded pid may have passed to another process since.
is_node() { grep -qazxF "$STATE/$1" "/proc/$2/cmdline" 2>/dev/null; }
has_ended() { ! is_node "$@"; }
remove_cgroup() { [ ! -d "$1" ] || find "$1" -depth -type d -exec rmdir {} +; }

for node in "${NODES[@]}"; do
  [ -f "$STATE/$node/unshare.pid" ] || continue
  pid=$(cat "$STATE/$node/unshare.pid")
  is_node "$node" "$pid" || continue
  kill -KILL "$(pgrep -P "$pid" || echo "$pid")"
  wait_for has_ended "$node" "$pid"
done
touch "$STATE/cgroups" "$STATE/netns"
while read -r cgroup; do wait_for remove_cgroup "$cgroup"; done <"$STATE/cgroups"
while read -r namespace; do [ ! -e "/run/netns/$namespace" ] || ip netns delete "$namespace"; done <"$STATE/netns"
rm -rf --one-file-system "$STATE"
say "removed cluster $E2E_CLUSTER"
