#!/bin/bash
# on_node.sh NODE COMMAND...: runs a command inside all of a node's namespaces.
source "$(dirname "$0")/settings.sh"
require_cluster
init=$(pgrep -P "$(cat "$STATE/$1/unshare.pid")") || die "node $1 of cluster $E2E_CLUSTER is not running"
PATH=$NODE_PATH exec nsenter --all --target "$init" "${@:2}"
