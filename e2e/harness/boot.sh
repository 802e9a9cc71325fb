#!/bin/bash
# boot.sh NODE: gives a node its cgroups and namespaces, and runs node.sh as pid 1 in them.
source "$(dirname "$0")/settings.sh"
node=$1

# Below the caller's own cgroups, so that its limits keep applying.
for controller in "${CGROUPS[@]}"; do
  case $controller in
    systemd) key=name=systemd ;;
    unified) key= ;;
    *) key=$controller ;;
  esac
  parent=/sys/fs/cgroup/$controller$(awk -F: -v key="$key" '$2 == key {print $3}' /proc/self/cgroup)
  cgroup=${parent%/}/$E2E_CLUSTER-$node
  mkdir "$cgroup"
  echo "$cgroup" >>"$STATE/cgroups"
  if [ "$controller" = cpuset ]; then
    for file in cpuset.{cpus,mems}; do cat "$parent/$file" >"$cgroup/$file"; done
  fi
  echo $$ >"$cgroup/cgroup.procs"
done

echo $$ >"$STATE/$node/unshare.pid"
exec env -i PATH="$NODE_PATH" HOME="$STATE" E2E_CACHE="$E2E_CACHE" E2E_CLUSTER="$E2E_CLUSTER" \
  nsenter --net="/run/netns/$E2E_CLUSTER-$node" \
  unshare --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc "$HARNESS/node.sh" "$node" "$STATE/$node"
