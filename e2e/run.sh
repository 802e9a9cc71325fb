#!/bin/bash
# run.sh [PYTEST ARGUMENT...]: runs e2e/ on a cluster made for this run, or on the one that E2E_KUBECONFIG names.
export E2E_CLUSTER=${E2E_CLUSTER:-hotseat-e2e}
source "$(dirname "$0")/harness/settings.sh"
cd "$REPO"
pytest=(.venv/bin/pytest --override-ini testpaths=e2e)
# These mostly wait, for Leases to run out and the like, or need no cluster. A whole run gives them a second one.
WAITING=(e2e/test_{survival,pool,day_two,upgrade,tenants,placement,scaling,monitoring,status_page}.py)
QUICK=(-m "not long" --durations=10)

[ -z "${E2E_KUBECONFIG:-}${E2E_CONTEXT:-}" ] || exec "${pytest[@]}" "$@"

clusters=("$E2E_CLUSTER")
[ $# != 0 ] || clusters+=("$E2E_CLUSTER-2")

finish() {
  local status=$? cluster
  trap '' INT TERM
  [ -z "${second:-}" ] || kill -- "-$second" 2>/dev/null || true
  for cluster in "${clusters[@]}"; do E2E_CLUSTER=$cluster "$HARNESS/down.sh" || status=1; done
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
for cluster in "${clusters[@]}"; do E2E_CLUSTER=$cluster "$HARNESS/down.sh"; done   # what a killed run left
"$HARNESS/build.sh"
"$HARNESS/up.sh" 8>&- || { "$HARNESS/diagnose.sh"; exit 1; }   # conftest.py does the same for a test that fails
if [ $# != 0 ]; then
  "$HARNESS/enter.sh" "${pytest[@]}" "$@" 8>&-
  exit
fi

# The second cluster starts while the first is tested.
log=$STATE-2.log status=0
# shellcheck disable=SC2016  # the inner shell expands them
E2E_CLUSTER=$E2E_CLUSTER-2 setsid bash -c '"$0/up.sh" || { "$0/diagnose.sh"; exit 1; }; exec "$0/enter.sh" "$@"' \
  "$HARNESS" "${pytest[@]}" "${QUICK[@]}" "${WAITING[@]}" >"$log" 2>&1 8>&- &
second=$!
"$HARNESS/enter.sh" "${pytest[@]}" "${QUICK[@]}" "${WAITING[@]/#/--ignore=}" 8>&- || status=1
wait $second || status=1
second=
cat "$log"
exit $status
