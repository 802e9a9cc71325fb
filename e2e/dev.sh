#!/bin/bash
# Keeps a test cluster up between edits.
source "$(dirname "$0")/harness/settings.sh"

usage() {
  cat <<TEXT
usage: e2e/dev.sh COMMAND

  up                   build the images and start the cluster
  reload               rebuild the images and load what changed; new Pods get the new code
  test [ARGUMENT...]   run pytest, by default on all of e2e/
  kubectl ARGUMENT...  run kubectl
  helm ARGUMENT...     run helm
  exec COMMAND...      run a command on the cluster's network, with its kubeconfig
  node NODE COMMAND... run a command on n1 or n2
  diagnose             print the cluster's state and last logs
  down                 remove the cluster
TEXT
}

case ${1:-} in
  up) "$HARNESS/tools.sh"; "$HARNESS/build.sh"; "$HARNESS/up.sh" ;;
  reload) require_cluster; "$HARNESS/build.sh"; "$HARNESS/load.sh" ;;
  test) cd "$REPO"; exec "$HARNESS/enter.sh" .venv/bin/pytest --override-ini testpaths=e2e "${@:2}" ;;
  kubectl | helm) exec "$HARNESS/enter.sh" "$@" ;;
  exec) exec "$HARNESS/enter.sh" "${@:2}" ;;
  node) exec "$HARNESS/on_node.sh" "${@:2}" ;;
  diagnose | down) exec "$HARNESS/$1.sh" ;;
  -h | --help) usage ;;
  *) usage >&2; exit 2 ;;
esac
