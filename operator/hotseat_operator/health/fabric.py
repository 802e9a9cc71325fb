"""Pure rules for a GPU's NVLink fabric.

On a board with NVSwitch, each GPU from Hopper on registers with Fabric Manager. Until it has, CUDA fails with
error 802 while every sensor reads well. Any other GPU says `N/A` or `Not Supported`, and has no findings.
"""

import re
from collections.abc import Iterator

from hotseat_operator.health.finding import Finding, Severity
from hotseat_operator.health.reading import Field, Reading

_NOT_JOINED = ("in progress", "not started")
# A failed registration may have any of NVML's errors as its status, so these are the values that are not one.
_NO_FAILURE = (
    "success",
    "nvml_success",
    "none",
    "n/a",
    "not supported",
    "insufficient permissions",
    "function not found",
    "requested functionality has been deprecated",
    # These two have findings of their own.
    "gpu requires reset",
    "gpu is lost",
)
_MISCONFIGURED = "incorrect|incompatible|no partition|insufficient (nvlink|resources)|.*invalid"
_BROKEN, _DEGRADED = (Severity.SOFT, "FabricError"), (Severity.WARNING, "FabricDegraded")
_HEALTH = (
    (Field.FABRIC_SUMMARY, "unhealthy", _BROKEN),
    (Field.FABRIC_ROUTE_UNHEALTHY, "true", _BROKEN),
    (Field.FABRIC_SUMMARY, "limited capacity", _DEGRADED),
    (Field.FABRIC_BANDWIDTH, "degraded", _DEGRADED),
    (Field.FABRIC_ROUTE_RECOVERY, "true", _DEGRADED),
    (Field.FABRIC_TIMEOUT_RECOVERY, "true", _DEGRADED),
    (Field.FABRIC_CONFIGURATION, _MISCONFIGURED, _DEGRADED),
)


def fabric_findings(reading: Reading) -> Iterator[Finding]:
    states = reading.all(Field.FABRIC_STATE)
    for state in states:
        if state.lower().startswith(_NOT_JOINED):
            message = f"it has not joined its NVLink fabric (state {state[:40]})"
            yield Finding(Severity.STARTING, "FabricNotJoined", message)
    # NVML gives the status a meaning only once the registration has completed.
    if not states or any(state.lower().startswith("completed") for state in states):
        for status in filter(_is_failure, reading.all(Field.FABRIC_STATUS)):
            yield Finding(*_BROKEN, f"it failed to join its NVLink fabric (status {status[:60]})")
    for field, pattern, kind in _HEALTH:
        for text in reading.all(field):
            if re.match(pattern, text, re.IGNORECASE):
                yield Finding(*kind, f"its NVLink fabric reports {field} = {text[:60]}")


def _is_failure(status: str) -> bool:
    """A paste may end in the middle of the status, or have a person's note after it."""
    said = status.lower()
    return not any(said.startswith(fine) or fine.startswith(said) for fine in _NO_FAILURE)
