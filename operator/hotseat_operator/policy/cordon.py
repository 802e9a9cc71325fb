"""What a GPU's health means for its replicas: its conditions, its remedy, and the breaker."""

import bisect
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from hotseat_engine.contract import SICK_GPU_SIGNS, Problem, Report
from hotseat_operator.api.conditions import RECONCILING, STALLED, Condition, find, holds
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import Fault, Health, HealthSettings
from hotseat_operator.api.shared_gpu import POOLED, SharedGPU

# These are the reasons of conditions that do not come from a fault.
ADMINISTRATOR = "Administrator"
UNDEAD = "PodWillNotEnd"
BREAKER_OPEN = "BreakerOpen"
AGENT_SILENT = "AgentSilent"
# A model gets this reason if it would fit, but only on a GPU that takes no replicas.
NO_GPU_IN_SERVICE = "GPUOutOfService"
# It gets one of these if no GPU is in service at all. The first is for any cause that has no other.
NO_GPU, NO_MATCHING_NODE, NODE_DRAINED = "NoGPU", "NoMatchingNode", "NodeDrained"
RUNTIME_CLASS_MISSING = "RuntimeClassMissing"
# These are reasons for which a GPU is outside the pool, though nothing is wrong with it.
NOT_RESERVED, NODE_NOT_IN_POOL, UNINSTALLED = "NotReserved", "NodeNotInPool", "Uninstalled"
_LEFT_OUT = {NOT_RESERVED, NODE_NOT_IN_POOL, UNINSTALLED, NODE_DRAINED}
# A GPU has this reason while it is in the pool only because no node at all matches the pool's selector.
POOL_HELD = "PoolHeld"


@dataclass(frozen=True)
class Assessment:
    """A GPU's Healthy and Cordoned conditions, and what a person should do about them."""

    healthy: Condition
    cordoned: Condition
    remedy: str | None


def breaker(gpu: SharedGPU, fleet: Collection[SharedGPU], settings: HealthSettings) -> str | None:
    """Returns why the circuit breaker keeps this faulty GPU from being cordoned, or None.

    When many GPUs turn faulty at once, the driver is the likelier cause. The breaker keeps no state. It
    closes when enough of those GPUs have recovered, or a person has cordoned them.
    """
    if gpu.fault is None:
        return None
    own, window = gpu.fault.since.timestamp(), seconds(settings.breaker_window)
    times = sorted(
        other.fault.since.timestamp() for other in fleet if other.fault and not other.spec.unschedulable
    )
    bursts = (
        bisect.bisect(times, first + window) - at
        for at, first in enumerate(times)
        if 0 <= own - first <= window
    )
    burst = max(bursts, default=0)
    if burst < settings.breaker_minimum or burst <= settings.breaker_share * len(fleet):
        return None
    return f"{burst} of {len(fleet)} GPUs turned faulty within {settings.breaker_window}"


def assess(
    gpu: SharedGPU,
    settings: HealthSettings,
    *,
    tripped: str | None,
    silence: str | None = None,
    undead: str | None = None,
) -> Assessment:
    """Derives a GPU's conditions from its health record.

    `tripped` is why the breaker is open, and `silence` is why the node's agent is not heard. `undead` names a
    deleted Pod that will not end.
    """
    health, fault = gpu.status.health or Health(), gpu.fault
    remedy = _remedy(gpu, fault, settings) if fault else health.warning_remedy
    if silence:
        healthy = Condition(type="Healthy", status="Unknown", reason=AGENT_SILENT, message=silence)
        remedy = f"Check the node, and the hotseat-agent Pod on it. {remedy or ''}".strip()
    elif fault:
        passed = "" if fault.showing else " (no longer showing)"
        healthy = Condition.of("Healthy", False, fault.reason, fault.message + passed)
    elif health.unobserved:
        healthy = Condition(type="Healthy", status="Unknown", reason="Unobserved", message=health.unobserved)
        remedy = "Run `hotseat health` on the node."
    elif doubt := health.unconfirmed:
        healthy = Condition(type="Healthy", status="Unknown", reason=doubt.reason, message=doubt.message)
        remedy = doubt.remedy
    elif health.warning:
        healthy = Condition.of("Healthy", True, "Degraded", health.warning)
    else:
        healthy = Condition.of("Healthy", True, "Healthy")

    # The breaker does not undo a cordon, because that GPU's models have already left.
    if fault and (not tripped or gpu.spec.unschedulable or eviction(gpu)):
        cordoned = Condition.of("Cordoned", True, fault.reason, fault.message)
    elif undead:
        cordoned = Condition.of(
            "Cordoned", True, UNDEAD, f"Pod {undead} was deleted, and may still hold memory"
        )
        remedy = remedy or "Find that Pod's processes on the node. If they cannot be killed, reboot it."
    elif gpu.spec.unschedulable:
        cordoned = Condition.of(
            "Cordoned", True, ADMINISTRATOR, "an administrator has taken it out of service"
        )
        remedy = f"{remedy or ''} To bring it back, run `hotseat uncordon {gpu.metadata.name}`.".strip()
    elif fault:
        cordoned = Condition.of("Cordoned", False, BREAKER_OPEN, f"{tripped}, so its models are not moved")
        remedy = f"If the fault is real, move them with `hotseat cordon {gpu.metadata.name}`. {remedy}"
    else:
        cordoned = Condition.of("Cordoned", False, "InService")
    return Assessment(healthy, cordoned, remedy)


def readiness(assessment: Assessment, pooled: Condition) -> list[Condition]:
    """Returns the condition by which Flux judges a GPU, if there is one. A cordon by hand is no failure."""
    healthy, cordoned = assessment.healthy, assessment.cordoned
    if healthy.status == "False":
        type, cause = STALLED, healthy
    elif cordoned.holds and cordoned.reason != ADMINISTRATOR:
        type, cause = STALLED, cordoned
    elif pooled.reason in _LEFT_OUT:
        return []
    elif not pooled.holds or pooled.reason == POOL_HELD:
        type, cause = STALLED, pooled
    elif not healthy.holds:
        type, cause = RECONCILING, healthy
    else:
        return []
    return [Condition.of(type, True, cause.reason, cause.message)]


def news(before: SharedGPU, now: Assessment) -> Iterator[tuple[str, str, bool]]:
    """Yields an event for each changed condition: its reason, its message, and whether it is a warning."""
    healthy, cordoned = (find(before.status.conditions, type) for type in ("Healthy", "Cordoned"))
    if now.healthy.reason != (healthy.reason if healthy else "Healthy"):
        well = now.healthy.reason == "Healthy"
        yield (
            now.healthy.reason,
            "it reads well" if well else f"{now.healthy.message}. {now.remedy}",
            not well,
        )
    if now.cordoned.reason == (cordoned.reason if cordoned else "InService"):
        return
    if now.cordoned.holds:
        yield "Cordoned", now.cordoned.message, now.cordoned.reason != ADMINISTRATOR
    elif now.cordoned.reason == BREAKER_OPEN:
        yield BREAKER_OPEN, now.cordoned.message, True
    else:
        yield "Uncordoned", "it is back in service", False


def suspicion(reports: Iterable[Report | None]) -> str | None:
    """A text that changes whenever one of a GPU's replicas meets a sign that the GPU is sick."""
    signs = [
        [crash.id for crash in report.crashes if crash.reason in SICK_GPU_SIGNS]
        for report in reports
        if report
    ]
    return ",".join(sorted(ids[-1] for ids in signs if ids)) or None


def has_reason(gpu: SharedGPU, reason: str) -> bool:
    return any(condition.reason == reason for condition in gpu.status.conditions)


def eviction(gpu: SharedGPU) -> str | None:
    """Why the GPU's replicas must stop at once, or None. Under other cordons they serve until replaced."""
    cordoned = find(gpu.status.conditions, "Cordoned")
    if cordoned is None or not cordoned.holds or cordoned.reason in (ADMINISTRATOR, UNDEAD):
        return None
    return f"GPU {gpu.metadata.name} is cordoned: {cordoned.message}"


def keeps_replicas(gpu: SharedGPU) -> bool:
    return not gpu.spec.unschedulable and not holds(gpu.status.conditions, "Cordoned")


def takes_replicas(gpu: SharedGPU) -> bool:
    # The record is read too, because the conditions follow it a moment later.
    health = gpu.status.health or Health()
    well = holds(gpu.status.conditions, "Healthy") and not (health.fault or health.unconfirmed)
    return keeps_replicas(gpu) and well


def sickest(gpus: Iterable[SharedGPU]) -> SharedGPU:
    """The GPU in the worst state, which decides a multi-GPU replica's fate. The first wins a tie."""
    return min(gpus, key=lambda gpu: (eviction(gpu) is None, keeps_replicas(gpu), takes_replicas(gpu)))


def drained(node: str) -> Problem:
    advice = f"`kubectl uncordon {node}` ends a drain by hand."
    return Problem(NODE_DRAINED, f"node {node} is cordoned or drained. {advice}", transient=True)


def only_place(gpu: SharedGPU, model: str, *, draining: bool) -> Problem:
    """The problem of a model that would fit on this GPU, and fits on no GPU that takes replicas."""
    healthy, cordoned, pooled = (
        find(gpu.status.conditions, type) for type in ("Healthy", "Cordoned", POOLED)
    )
    reason = NO_GPU_IN_SERVICE
    if cordoned and cordoned.holds:
        # The message does not name the Pod, which may be another tenant's.
        why = f"is cordoned: {'a Pod on it will not end' if cordoned.reason == UNDEAD else cordoned.message}"
    elif draining:
        reason, why = NODE_DRAINED, f"cannot be used: {drained(gpu.status.node).message}"
    elif pooled and not pooled.holds:
        reason = pooled.reason if pooled.reason == RUNTIME_CLASS_MISSING else reason
        why = f"cannot be used: {pooled.message}"
    elif healthy and not healthy.holds:
        why = f"is not known to be healthy: {healthy.message}"
    else:
        why = "takes no replicas just now"
    message = f"model {model} fits on no GPU in service. It would on {gpu.metadata.name}, which {why}"
    return Problem(reason, message, transient=True)


def _remedy(gpu: SharedGPU, fault: Fault, settings: HealthSettings) -> str:
    uncordon = f"hotseat uncordon {gpu.metadata.name}"
    steps = [fault.remedy] if fault.showing or fault.awaits_reset else []
    if fault.awaits_reset and not fault.reset_requested:
        steps.append(f"A reboot is noticed; after a reset, run `{uncordon} --was-reset`.")
    clean = f"it has read well for {settings.clean_period}"
    if fault.awaits_person:
        steps.append(
            f"It keeps relapsing. Have it examined: it stays out until you run `{uncordon}`, and {clean}."
        )
    else:
        steps.append(f"{'After that, it' if fault.awaits_reset else 'It'} returns once {clean}.")
    return " ".join(steps)
