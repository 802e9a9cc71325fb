#!/bin/bash
# enter.sh COMMAND...: runs a command on the cluster's network, with its kubectl, helm and kubeconfig.
source "$(dirname "$0")/settings.sh"
require_cluster

export PATH=$TOOLS/kubernetes/bin:$PATH
export KUBECONFIG=$STATE/admin.conf KUBECACHEDIR=$STATE/kubectl
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY "${!HELM_KUBE@}"

# What conftest.py reads.
export E2E_KUBECONFIG=$KUBECONFIG E2E_CONTEXT=$E2E_CLUSTER E2E_STATE=$STATE E2E_MODELS_PATH=$NODE_MODELS
export E2E_OPERATOR_IMAGE=$OPERATOR_IMAGE E2E_ENGINE_IMAGE=$ENGINE_IMAGE E2E_STANDIN_ENGINE_IMAGE=$STANDIN_ENGINE_IMAGE
export E2E_RELEASED_CHART=$RELEASED_SOURCE/charts/hotseat
export E2E_RELEASED_OPERATOR_IMAGE=$RELEASED_OPERATOR_IMAGE E2E_RELEASED_ENGINE_IMAGE=$RELEASED_ENGINE_IMAGE

exec nsenter --net="/run/netns/$E2E_CLUSTER-n1" "$@"
