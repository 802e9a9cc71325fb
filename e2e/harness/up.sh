#!/bin/bash
# Starts the cluster: a network namespace for each node, joined by a bridge, with no route out.
source "$(dirname "$0")/settings.sh"

connect() {
  local node=$1 namespace=$E2E_CLUSTER-$1 other
  ip netns add "$namespace"
  echo "$namespace" >>"$STATE/netns"
  ip -n "$namespace" link set lo up
  if [ "$node" = n1 ]; then
    ip -n "$namespace" link add eth0 type bridge
  else
    ip -n "$E2E_CLUSTER-n1" link add "to-$node" type veth peer name eth0 netns "$namespace"
    ip -n "$E2E_CLUSTER-n1" link set "to-$node" master eth0 up
  fi
  ip -n "$namespace" address add "$(node_address "$node")/24" dev eth0
  ip -n "$namespace" link set eth0 up
  ip -n "$namespace" route add 10.96.0.0/16 dev eth0   # ClusterIPs need some route, and there is no default
  for other in "${NODES[@]}"; do
    [ "$other" = "$node" ] || ip -n "$namespace" route add "$(pod_subnet "$other")" via "$(node_address "$other")"
  done
  ip netns exec "$namespace" sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
}

kubectl() { "$HARNESS/enter.sh" kubectl "$@"; }
node_field() { kubectl get node "$1" -o "jsonpath=$2"; }
schedulable() { [ "$(node_field "$1" '{.spec.taints}{.status.conditions[?(@.type=="Ready")].status}')" = True ]; }
offers_gpus() { [ "$(node_field "$GPU_NODE" '{.status.allocatable.nvidia\.com/gpu}')" -gt 0 ]; }

[ ! -e "$STATE" ] || die "cluster $E2E_CLUSTER exists already. Run e2e/dev.sh down."
say "starting cluster $E2E_CLUSTER"
mkdir -p "$(dirname "$STATE")"
mkdir -m 700 "$STATE"
mkdir -p "$STATE/models" "$STATE/$GPU_NODE/gpus"
"$HARNESS/pki.sh"
"$PYTHON" "$STANDINS/gpus.py" "$STATE/$GPU_NODE/gpus/gpus.json" "${E2E_GPUS:-2}" "${E2E_GPU_MIB:-4096}"
"$HARNESS/seed.sh"
for node in "${NODES[@]}"; do connect "$node"; done
for node in "${NODES[@]}"; do
  setsid -f "$HARNESS/boot.sh" "$node" >"$STATE/$node/init.log" 2>&1 </dev/null
done

"$PYTHON" "$HARNESS/fetch_models.py" "$STATE/models"

wait_for kubectl get serviceaccount default
for node in "${NODES[@]}"; do wait_for schedulable "$node"; done
wait_for offers_gpus
kubectl apply --filename "$STANDINS/runtime-classes.yaml" >/dev/null
kubectl label node "$GPU_NODE" nvidia.com/gpu.{present,deploy.client,deploy.device-plugin}=true >/dev/null
say "cluster $E2E_CLUSTER is ready"
