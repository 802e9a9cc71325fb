#!/bin/bash
# run.sh [PYTEST ARGUMENT...]: runs e2e/ on a cluster made for this run, or on the one that E2E_KUBECONFIG names.
export E2E_CLUSTER=${E2E_CLUSTER:-hotseat-e2e}
source "$(dirname "$0")/harness/settings.sh"
cd "$REPO"
pytest=(.venv/bin/pytest --override-ini testpaths=e2e "$@")

[ -z "${E2E_KUBECONFIG:-}${E2E_CONTEXT:-}" ] || exec "${pytest[@]}"

finish() {
  local status=$?
  trap '' INT TERM
  "$HARNESS/down.sh" || status=1
  say "took $SECONDS s"
  exit $status
}

"$HARNESS/tools.sh"
mkdir -p "$(dirname "$STATE")"
exec 8>"$STATE.lock"
flock --nonblock 8 || die "another run is using cluster $E2E_CLUSTER. Wait, or set E2E_CLUSTER to another name."
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
"$HARNESS/down.sh"   # what a killed run left
"$HARNESS/build.sh"
"$HARNESS/up.sh" 8>&- || {   # conftest.py does the same for a test that fails
  "$HARNESS/diagnose.sh"
  exit 1
}
"$HARNESS/enter.sh" "${pytest[@]}" 8>&-
