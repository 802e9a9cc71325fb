#!/bin/bash
# Makes the cluster's certificate authority, and a certificate and kubeconfig for each of its parts.
source "$(dirname "$0")/settings.sh"
umask 077
mkdir "$STATE/pki"
cd "$STATE/pki"

# certify NAME SUBJECT [OPENSSL OPTION...]
certify() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "$1.key" -out "$1.crt" -subj "${@:2}" 2>errors || die "$(cat errors)"
}

issue() { certify "$@" -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE; }

# client NAME SUBJECT
client() {
  issue "$1" "$2"
  cat >"$STATE/$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: $E2E_CLUSTER
contexts: [{name: $E2E_CLUSTER, context: {cluster: $E2E_CLUSTER, user: $1}}]
clusters: [{name: $E2E_CLUSTER, cluster: {server: "https://$API_ADDRESS:6443", certificate-authority: "$PWD/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PWD/$1.crt", client-key: "$PWD/$1.key"}}]
YAML
}

certify ca /CN=hotseat-e2e -addext keyUsage=critical,keyCertSign
openssl ecparam -name prime256v1 -genkey -noout -out service-accounts.key
names=(DNS:kubernetes{,.default{,.svc{,.cluster.local}}} "IP:$API_ADDRESS" IP:10.96.0.1)
issue apiserver /CN=kube-apiserver -addext "subjectAltName=$(IFS=,; echo "${names[*]}")"
client admin /O=system:masters/CN=admin
client controller-manager /CN=system:kube-controller-manager
client scheduler /CN=system:kube-scheduler
client proxy /CN=system:kube-proxy
for node in "${NODES[@]}"; do client "$node" "/O=system:nodes/CN=system:node:$node"; done
