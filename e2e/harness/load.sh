#!/bin/bash
# Loads the built images into the running nodes.
source "$(dirname "$0")/settings.sh"
require_cluster

say "loading the images"
exec 9>"$LAYOUT.lock"
flock --shared 9
for node in "${NODES[@]}"; do import_images "$HARNESS/on_node.sh" "$node" ctr; done
