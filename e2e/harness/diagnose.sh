#!/bin/bash
# Prints what helps to explain a failure, and keeps the nodes' and containers' whole logs.
source "$(dirname "$0")/settings.sh"
require_cluster
set +e
shopt -s nullglob

kubectl() { "$HARNESS/enter.sh" kubectl --request-timeout 10s "$@" 2>&1; }
heading() { printf '\n===== %s\n' "$*"; }

heading "nodes, Pods and Services"
kubectl get nodes,pods,services --all-namespaces --output wide
heading "Hotseat's resources"
kubectl get hotseat --all-namespaces --output wide
heading "Leases"
kubectl get leases --all-namespaces --field-selector metadata.namespace!=kube-node-lease,metadata.namespace!=kube-system
heading "the last Events"
kubectl get events --all-namespaces --sort-by .metadata.creationTimestamp | tail -n 50

for log in "$STATE"/*/var/log/pods/*/*/*.log; do
  [ -s "$log" ] || continue
  heading "${log#*/var/log/pods/}"
  tail -n 30 "$log" | cut -d ' ' -f 4-
done
for log in "$STATE"/*/*.log; do
  [ -s "$log" ] || continue
  heading "${log#"$STATE"/}"
  tail -n 4 "$log" | cut -c 1-300
done

kept=$E2E_CACHE/logs/$E2E_CLUSTER
rm -rf "$kept"
mkdir -p "$kept"
(cd "$STATE" && cp --recursive --parents ./*/*.log ./*/var/log/pod[s] "$kept")
say "the whole logs are in $kept"
