#!/bin/bash
# Checks that this machine can host the cluster, and fetches the tools that the cache lacks.
source "$(dirname "$0")/settings.sh"

DEBIAN_PACKAGES=(ca-certificates chromium chromium-driver debootstrap iproute2 iptables netavark openssl procps util-linux)
INSTEAD="Or test on a cluster of yours, such as kind: see e2e/README.md."

check_machine() {
  local controller
  [ "$(id -u)" = 0 ] || die "starting the test cluster needs root. $INSTEAD"
  [ -x "$PYTHON" ] || die "$PYTHON is missing. Run make install."
  grep -qsx VERSION_CODENAME=bookworm /etc/os-release || die "the test cluster needs Debian 12. $INSTEAD"
  for controller in "${CGROUPS[@]}"; do
    [ -f "/sys/fs/cgroup/$controller/cgroup.procs" ] ||
      die "the test cluster needs hybrid cgroups (v1), and /sys/fs/cgroup/$controller is missing." \
        "Boot with systemd.unified_cgroup_hierarchy=0. $INSTEAD"
  done
  command -v micromamba >/dev/null ||
    die "micromamba, which fetches Kubernetes and buildah, is not on PATH. Install it. $INSTEAD"
}

install_debian_packages() {
  local package missing=()
  for package in "${DEBIAN_PACKAGES[@]}"; do
    dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
  done
  [ ${#missing[@]} != 0 ] || [ -z "$(debian_mirror)" ] || return 0
  say "installing Debian packages: ${missing[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# cached NAME FETCHER PACKAGE...: runs FETCHER FOLDER PACKAGE..., unless it has succeeded with these packages
cached() {
  local folder=$TOOLS/$1 fetcher=$2
  shift 2
  [ "$(cat "$folder/.fetched" 2>/dev/null)" != "$*" ] || return 0
  say "fetching $*"
  rm -rf "$folder"
  "$fetcher" "$folder" "$@"
  echo "$*" >"$folder/.fetched"
}

from_conda_forge() {
  MAMBA_ROOT_PREFIX=$TOOLS/mamba micromamba create --yes --quiet --channel conda-forge --prefix "$@"
}

from_pypi() {
  "$PYTHON" -m venv "$1"
  "$1/bin/pip" install --quiet "${@:2}"
}

# Unpacked, not installed, and with apt state of its own: the machine's sources stay as they are.
from_debian_13() (
  local folder=$1 apt=$1/apt package
  shift
  mkdir -p "$apt"/{lists/partial,cache/archives/partial}
  cd "$apt"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) trixie main" >sources.list
  local options=(-qq -o "Dir::Etc::sourcelist=$apt/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$apt/lists" -o "Dir::Cache=$apt/cache" -o APT::Sandbox::User=root)
  apt-get "${options[@]}" update
  apt-get "${options[@]}" download "$@"
  for package in *.deb; do dpkg -x "$package" "$folder"; done
  rm -r "$apt"
)

check_machine
mkdir -p "$TOOLS"
exec 9>"$TOOLS/lock"
flock 9
install_debian_packages
# Side by side, since each mostly uses one core or none.
{
  cached buildah from_conda_forge buildah skopeo
  cached kubernetes from_conda_forge kubernetes-{server,node,client}=1.34 kubernetes-helm runc cni-plugins coredns
  # The tests run on the cluster's network, from which they could not fetch it.
  (cd "$REPO" && "$PYTHON" -c 'from tests.conda import installed; installed("seaweedfs")')
} &
fetching=($!)
{
  # Debian 12's containerd ignores CDI, and its etcd lacks watch progress.
  cached trixie from_debian_13 containerd etcd-server
  cached prometheus from_debian_13 prometheus promtool
  cached grpc from_pypi 'grpcio>=1.60,<2' 'grpcio-tools>=1.60,<2'
} &
fetching+=($!)
status=0
for job in "${fetching[@]}"; do wait "$job" || status=1; done
exit $status
