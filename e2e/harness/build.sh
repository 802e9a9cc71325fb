#!/bin/bash
# Builds the images with buildah, on a base made by debootstrap, into an OCI layout. Needs no registry.
source "$(dirname "$0")/settings.sh"

# In a mount namespace, so that buildah keeps its storage in the cache and leaves no mount behind.
[ "${1:-}" = --unshared ] || exec unshare --mount "$0" --unshared

WORK=$E2E_CACHE/buildah
STORAGE=/var/lib/containers/storage
POLICY=(--signature-policy "$TOOLS/buildah/etc/containers/policy.json")
mkdir -p "$WORK"/{lib,cache,run,tmp} "$LAYOUT"
exec 9>"$LAYOUT.lock"
flock 9
MIRROR=$(debian_mirror)
mount --bind "$WORK/lib" /var/lib
mount --bind "$WORK/cache" /var/cache
mount -t tmpfs tmpfs "$WORK/run"
cat >"$WORK/containers.conf" <<CONF
[engine]
helper_binaries_dir = ["/usr/lib/podman"]
[network]
network_config_dir = "$WORK/networks"
CONF

buildah() {
  CONTAINERS_CONF=$WORK/containers.conf TMPDIR=$WORK/tmp PATH=$TOOLS/buildah/bin:$PATH \
    command buildah --storage-driver overlay --root "$STORAGE" --runroot "$WORK/run" "$@"
}

# Python with its headers, like the public base image. It sleeps, so it also serves as the Pods' sandbox.
build_base() {
  local rootfs=$WORK/rootfs container
  say "building $BASE_IMAGE"
  rm -rf --one-file-system "$rootfs"
  debootstrap --variant=minbase --include=python3,python3-venv,libpython3-dev,ca-certificates \
    bookworm "$rootfs" "$MIRROR" >"$WORK/build.log" || fail
  rm -f "$rootfs"/var/cache/apt/archives/*.deb "$rootfs"/var/lib/apt/lists/*_*
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$rootfs" / >/dev/null
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --cmd 'sleep infinity' "$container"
  buildah commit --quiet "${POLICY[@]}" --rm "$container" "$BASE_IMAGE" >/dev/null
  rm -rf --one-file-system "$rootfs"
}

# Lends this machine's pip settings to the builds as mounts, which leave no trace in an image.
lend_pip_settings() {
  local link
  MOUNTS=(--volume "$WORK/pip.conf:/etc/pip.conf:ro"
    --volume "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/run/pip-ca.crt:ro")
  for link in ${PIP_FIND_LINKS:-}; do
    [ ! -d "$link" ] || MOUNTS+=(--volume "$link:$link:ro")
  done
  cat >"$WORK/pip.conf" <<CONF
[global]
cert = /run/pip-ca.crt
${PIP_FIND_LINKS:+find-links = $PIP_FIND_LINKS}
${PIP_INDEX_URL:+index-url = $PIP_INDEX_URL}
${PIP_DEFAULT_TIMEOUT:+timeout = $PIP_DEFAULT_TIMEOUT}
CONF
}

# build IMAGE BASE CONTAINERFILE CONTEXT
build() {
  say "building $1"
  buildah build "${POLICY[@]}" --layers --isolation chroot --pull=never "${MOUNTS[@]}" \
    --ulimit "nofile=$(ulimit -Hn):$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu):$(ulimit -Hu)" \
    --tag "$1" --build-arg "BASE=$2" --file "$3" "$4" >"$WORK/build.log" 2>&1 || fail
}

export_release() {
  rm -rf "$WORK/release"
  mkdir -p "$WORK/release" "$(dirname "$RELEASED_SOURCE")"
  git -C "$REPO" archive "$RELEASE" | tar -x -C "$WORK/release" && mv "$WORK/release" "$RELEASED_SOURCE"
}

fail() {
  tail -n 40 "$WORK/build.log" >&2
  die "the build failed. Its log is $WORK/build.log."
}

buildah inspect --type image "$BASE_IMAGE" >/dev/null 2>&1 || build_base
lend_pip_settings
build "$OPERATOR_IMAGE" "$BASE_IMAGE" "$REPO/operator/Containerfile" "$REPO"
build "$ENGINE_IMAGE" "$BASE_IMAGE" "$REPO/engine/Containerfile" "$REPO"
build "$STANDIN_ENGINE_IMAGE" "$ENGINE_IMAGE" "$STANDINS/Containerfile" "$STANDINS"
images=("$BASE_IMAGE" "$OPERATOR_IMAGE" "$ENGINE_IMAGE" "$STANDIN_ENGINE_IMAGE")
if [ -d "$RELEASED_SOURCE" ] || export_release; then
  build "$RELEASED_OPERATOR_IMAGE" "$OPERATOR_IMAGE" "$REPO/e2e/released.Containerfile" "$RELEASED_SOURCE"
  build "$RELEASED_ENGINE_IMAGE" "$STANDIN_ENGINE_IMAGE" "$REPO/e2e/released.Containerfile" "$RELEASED_SOURCE"
  images+=("$RELEASED_OPERATOR_IMAGE" "$RELEASED_ENGINE_IMAGE")
else
  say "this clone lacks commit $RELEASE, so the upgrade from it cannot be tested"
fi

say "exporting the images"
for image in "${images[@]}"; do
  # Uncompressed, a layer keeps its digest, so one that the layout holds is not read again.
  "$TOOLS/buildah/bin/skopeo" --insecure-policy --tmpdir "$WORK/tmp" copy --quiet --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$STORAGE+$WORK/run]$image" "oci:$LAYOUT:$image"
done
buildah rmi --prune >/dev/null
"$PYTHON" "$HARNESS/oci_layout.py" prune "$LAYOUT"
