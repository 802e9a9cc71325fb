#!/bin/bash
# node.sh NODE FOLDER: pid 1 of a node. Starts its programs, each with a log in FOLDER.
source "$(dirname "$0")/settings.sh"
[ $$ = 1 ] || die "only boot.sh may run node.sh"
NODE=$1
HERE=$2
PKI=$STATE/pki

# start NAME COMMAND...
start() { "${@:2}" >"$HERE/$1.log" 2>&1 & }

api_is_ready() { kubectl --kubeconfig "$STATE/admin.conf" get --raw /readyz; }

mount_file_systems() {
  local controller folder tunable options
  umount -R /sys
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in "${CGROUPS[@]}"; do
    case $controller in
      systemd) options=(-t cgroup -o "none,name=systemd") ;;
      unified) options=(-t cgroup2) ;;
      *) options=(-t cgroup -o "$controller") ;;
    esac
    mount --mkdir "${options[@]}" cgroup "/sys/fs/cgroup/$controller"
  done
  mount -t tmpfs tmpfs /run
  for folder in /var/lib /var/log; do
    mkdir -p "$HERE$folder"
    mount --bind "$HERE$folder" "$folder"
  done
  mount --mkdir --bind "$STATE/models" "$NODE_MODELS"
  # kubelet writes these machine-wide tunables, so it gets copies.
  for tunable in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} kernel/keys/root_max{keys,bytes}; do
    cat "/proc/sys/$tunable" >"/run/${tunable##*/}"
    mount --bind "/run/${tunable##*/}" "/proc/sys/$tunable"
  done
  mount --make-rshared /
}

start_control_plane() {
  start etcd etcd --data-dir /run/etcd --listen-peer-urls http://127.0.0.1:2380 \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
  # They share the machine's cores with everything else, and memory is the cheaper.
  local -x GOGC=400
  start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --bind-address "$API_ADDRESS" --advertise-address "$API_ADDRESS" --service-cluster-ip-range 10.96.0.0/16 \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
    --client-ca-file "$PKI/ca.crt" --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$PKI/service-accounts.key" \
    --service-account-signing-key-file "$PKI/service-accounts.key" --kubelet-preferred-address-types InternalIP \
    --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key"
  wait_for api_is_ready
  start controller-manager kube-controller-manager --kubeconfig "$STATE/controller-manager.conf" \
    --leader-elect=false --secure-port 0 --flex-volume-plugin-dir /run/flex --kube-api-qps 200 --kube-api-burst 400 \
    --use-service-account-credentials --service-account-private-key-file "$PKI/service-accounts.key" \
    --root-ca-file "$PKI/ca.crt" --pvclaimbinder-sync-period 1s --node-monitor-grace-period 25s
  start scheduler kube-scheduler --kubeconfig "$STATE/scheduler.conf" --leader-elect=false --secure-port 0
  cat >"$HERE/Corefile" <<CONF
.:53 {
  bind $API_ADDRESS
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/admin.conf $E2E_CLUSTER
  }
}
CONF
  start coredns coredns -conf "$HERE/Corefile"
}

start_containerd() {
  mkdir "$HERE/cni" /run/cdi
  cat >"$HERE/cni/pods.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "$(pod_subnet "$NODE")"}]]}
}]}
JSON
  cat >"$HERE/containerd.toml" <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$BASE_IMAGE"
  restrict_oom_score_adj = true
  disable_apparmor = true
  enable_cdi = true
  cdi_spec_dirs = ["/run/cdi"]
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$TOOLS/kubernetes/lib/cni"
  conf_dir = "$HERE/cni"
TOML
  [ "$NODE" != "$GPU_NODE" ] || gpu_handlers >>"$HERE/containerd.toml"
  start containerd containerd --config "$HERE/containerd.toml"
}

# Each handler is the stand-in for NVIDIA's toolkit. It sees the Pod's annotations, as an NRI plug-in would.
gpu_handlers() {
  local handler
  for handler in runc nvidia nvidia-cdi; do
    cat <<TOML
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.$handler]
  runtime_type = "io.containerd.runc.v2"
  pod_annotations = ["nvidia.cdi.k8s.io", "nvidia.cdi.k8s.io/*"]
  options.BinaryName = "$HERE/runtimes/$handler"
TOML
  done
}

start_kubelet() {
  cat >"$HERE/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: 20
nodeStatusReportFrequency: 5m
clusterDNS: [$API_ADDRESS]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /run/flex
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML
  wait_for api_is_ready
  start kubelet kubelet --config "$HERE/kubelet.yaml" --kubeconfig "$STATE/$NODE.conf" --node-ip "$(node_address "$NODE")"
  start proxy kube-proxy --kubeconfig "$STATE/proxy.conf" --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    --iptables-min-sync-period 0s
}

start_standins() {
  local runtime
  mkdir "$HERE/runtimes"
  for runtime in runc nvidia nvidia-cdi; do ln -s "$STANDINS/runtime.sh" "$HERE/runtimes/$runtime"; done
  install -m 755 "$STANDINS/nvidia_smi.py" "$HERE/nvidia-smi"
  start device-plugin "$STANDIN_PYTHON" -B "$STANDINS/device_plugin.py" "$HERE"
}

export STANDIN_PYTHON=$TOOLS/grpc/bin/python   # runtime.sh inherits it through containerd
hostname "$NODE"
mount_file_systems
[ "$NODE" != "$GPU_NODE" ] || start_standins
start_containerd
[ "$NODE" != n1 ] || start_control_plane
start_kubelet
while true; do   # and reap orphans
  sleep 3600 &
  wait $! || true
done
