# Names and places that every harness script agrees on. Sourced, never run.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
umask 022

HARNESS=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
REPO=$(realpath "$HARNESS/../..")
STANDINS=$REPO/e2e/standins
PYTHON=$REPO/.venv/bin/python

export E2E_CACHE=${E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hotseat-e2e}
export E2E_CLUSTER=${E2E_CLUSTER:-hotseat-dev}
TOOLS=$E2E_CACHE/tools
LAYOUT=$E2E_CACHE/images                 # the built images, as an OCI layout
STATE=$E2E_CACHE/clusters/$E2E_CLUSTER   # all that one cluster owns; removed with it

NODES=(n1 n2)
GPU_NODE=n2
NODE_PATH=$TOOLS/trixie/usr/bin:$TOOLS/kubernetes/bin:/usr/sbin:/usr/bin:/sbin:/bin
NODE_MODELS=/var/lib/models              # where each node sees $STATE/models
CGROUPS=(cpu cpuacct cpuset memory devices freezer blkio pids systemd unified)
API_ADDRESS=10.250.0.1

BASE_IMAGE=localhost/hotseat-base:e2e
OPERATOR_IMAGE=localhost/hotseat-operator:e2e
ENGINE_IMAGE=localhost/hotseat-engine:e2e
STANDIN_ENGINE_IMAGE=localhost/hotseat-engine-standin:e2e

RELEASE=cd89097                          # the commit that test_upgrade.py upgrades from
RELEASED_SOURCE=$E2E_CACHE/releases/$RELEASE
RELEASED_OPERATOR_IMAGE=localhost/hotseat-operator:$RELEASE
RELEASED_ENGINE_IMAGE=localhost/hotseat-engine-standin:$RELEASE

say() { echo "e2e: $*" >&2; }
die() { say "$@"; exit 1; }

node_address() { echo "10.250.0.${1#n}"; }
pod_subnet() { echo "10.244.${1#n}.0/24"; }
debian_mirror() {
  # shellcheck disable=SC2016  # apt expands it
  apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p
}

require_cluster() { [ -f "$STATE/admin.conf" ] || die "cluster $E2E_CLUSTER is not up. Run e2e/dev.sh up."; }

# wait_for COMMAND...: retries for 90 s
wait_for() {
  local deadline=$((SECONDS + 90))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for: $*"
    sleep 0.2
  done
}

# import_images CTR...: gives a containerd the built images, sending only the layers that it lacks
import_images() {
  local ctr=("$@" --namespace k8s.io) held
  wait_for "${ctr[@]}" version
  mapfile -t held < <("${ctr[@]}" content list --quiet)
  "$PYTHON" "$HARNESS/oci_layout.py" archive "$LAYOUT" "${held[@]}" | "${ctr[@]}" images import - >/dev/null
}
