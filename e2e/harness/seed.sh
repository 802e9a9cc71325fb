#!/bin/bash
# Gives nodes that are about to start the built images, already unpacked. Unpacking torch is slow, so it is
# done once, into a containerd store in the cache, and each node gets a copy made of hard links.
source "$(dirname "$0")/settings.sh"

# containerd mounts layers as it unpacks them, and keeps its sockets in /run.
[ "${1:-}" = --unshared ] || exec unshare --mount "$0" --unshared

STORE=$E2E_CACHE/containerd
PATH=$NODE_PATH
exec 9>"$LAYOUT.lock"
flock 9
mount -t tmpfs tmpfs /run

say "unpacking the images"
cat >/run/containerd.toml <<TOML
version = 2
root = "$STORE"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
TOML
(
  containerd --config /run/containerd.toml >"$STATE/seed.log" 2>&1 &
  daemon=$!
  trap 'kill $daemon; wait $daemon' EXIT
  import_images ctr
)

for node in "${NODES[@]}"; do
  copy=$STATE/$node/var/lib/containerd
  mkdir -p "$(dirname "$copy")"
  cp --archive --link "$STORE" "$copy"
  # Layers never change, but the databases do.
  (cd "$STORE" && cp --remove-destination --parents ./*/*.db "$copy")
done
