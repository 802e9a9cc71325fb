"""Pure functions over one GPU's health: when findings become a fault, and when a fault has passed."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import RELEASED, WAS_RESET, Fault, Health, HealthSettings, Unconfirmed
from hotseat_operator.health.finding import RESET_REQUIRED, Finding, Severity


@dataclass(frozen=True)
class Moment:
    # `time` is the wall clock, for stored times. `clock` is monotonic, for times that stay in this process.
    time: datetime
    clock: float
    boot_id: str


@dataclass(frozen=True)
class History:
    """What is known of one GPU. Only `health` is stored, so a restart begins a clean period again."""

    health: Health
    # These count the probes in a row that showed a fault, and those that said nothing of the GPU.
    suspicions: int = 0
    silences: int = 0
    clean_since: float | None = None
    warned_at: float | None = None
    starting_since: float | None = None


def apply_silent_probe(history: History, why: str, settings: HealthSettings) -> History:
    """Takes in a probe that says nothing of this GPU. Such a probe neither confirms nor clears a fault."""
    history = replace(history, silences=history.silences + 1, clean_since=None)
    return _with(history, unobserved=why) if history.silences >= settings.confirmations else history


def apply_probe(history: History, found: list[Finding], now: Moment, settings: HealthSettings) -> History:
    """Takes in a probe that shows this GPU, which may also clear a fault. `found` has the worst first."""
    history, found = _timing_the_start(history, found, now, settings)
    troubles = [each for each in found if each.severity > Severity.WARNING]
    suspect = any(each.severity >= Severity.SOFT for each in found)
    history = replace(history, silences=0, suspicions=history.suspicions + 1 if suspect else 0)
    history = _after_any_reset(_with(history, unobserved=None), troubles, now)
    history = apply_findings(history, found, now, settings)
    history = _with(history, unconfirmed=None if history.health.fault else _unconfirmed(found))
    fault, clean_period = history.health.fault, seconds(settings.clean_period)
    if history.warned_at is None or now.clock - history.warned_at >= clean_period:
        history = _with(history, warning=None, warning_remedy=None)
    if troubles or fault is None:
        return replace(history, clean_since=None)
    clean_since = now.clock if history.clean_since is None else history.clean_since
    history = replace(history, clean_since=clean_since)
    if fault.awaits_reset or fault.awaits_person or now.clock - clean_since < clean_period:
        return _with(history, fault=fault.model_copy(update={"showing": False}))
    return _with(history, fault=None, returned_at=now.time)


def apply_findings(history: History, found: list[Finding], now: Moment, settings: HealthSettings) -> History:
    """Takes in the findings of a probe or an Xid event. This can raise a fault, but never clears one."""
    faults = [each for each in found if each.severity >= Severity.SOFT]
    if warnings := [each for each in found if each.severity == Severity.WARNING]:
        history = replace(history, warned_at=now.clock)
        history = _with(history, warning=_evidence(warnings), warning_remedy=warnings[0].remedy)
    if not faults:
        return history
    history, hard = replace(history, clean_since=None), faults[0].severity == Severity.HARD
    health, before = history.health, history.health.fault
    if before is None and not hard and history.suspicions < settings.confirmations:
        return history
    if before is None:
        window = timedelta(seconds=seconds(settings.relapse_window))
        relapsed = health.returned_at is not None and now.time - health.returned_at < window
        history = _with(history, faults=health.faults + 1, relapses=health.relapses + 1 if relapsed else 0)
    # The first hard finding is the cause, and what follows are its symptoms.
    standing = before if before and before.awaits_reset else None
    fault = Fault(
        reason=standing.reason if standing else faults[0].reason,
        message=standing.message if standing else _evidence(faults),
        remedy=standing.remedy if standing else faults[0].remedy,
        since=before.since if before else now.time,
        boot_id=now.boot_id,
        awaits_reset=hard or standing is not None,
        reset_requested=_asks_for_reset(faults) or bool(standing and standing.reset_requested),
        awaits_person=history.health.relapses >= settings.relapses,
    )
    return _with(history, fault=fault)


def apply_release(history: History, annotations: dict[str, str]) -> History:
    """Takes in the annotations that `hotseat uncordon` sets. A fault that still shows is kept."""
    health = history.health
    words = {name: annotations[name] for name in (RELEASED, WAS_RESET) if name in annotations}
    news = {name for name, value in words.items() if value != health.acknowledged.get(name)}
    history = _with(history, acknowledged=health.acknowledged | words)
    if not news or health.fault is None:
        return history
    ends = {"awaits_person": False} | ({"awaits_reset": False} if WAS_RESET in news else {})
    return _with(history, fault=health.fault.model_copy(update=ends), relapses=0)


def _timing_the_start(
    history: History, found: list[Finding], now: Moment, settings: HealthSettings
) -> tuple[History, list[Finding]]:
    """Notes since when the GPU has been starting, and makes those findings soft once that is too long."""
    if all(each.severity != Severity.STARTING for each in found):
        return replace(history, starting_since=None), found
    since = now.clock if history.starting_since is None else history.starting_since
    if now.clock - since >= seconds(settings.fabric_timeout):
        found = [
            replace(each, severity=Severity.SOFT) if each.severity == Severity.STARTING else each
            for each in found
        ]
    return replace(history, starting_since=since), found


def _unconfirmed(found: list[Finding]) -> Unconfirmed | None:
    if barring := [each for each in found if each.bars_new_replicas]:
        return Unconfirmed(reason=barring[0].reason, message=_evidence(barring), remedy=barring[0].remedy)
    return None


def _after_any_reset(history: History, faults: list[Finding], now: Moment) -> History:
    """Stops waiting for a reset once the node has rebooted, or the driver no longer asks for one."""
    fault = history.health.fault
    # A GPU that cannot be read cannot ask for a reset either, so only a probe with no fault counts.
    if fault is None or (fault.boot_id == now.boot_id and (faults or not fault.reset_requested)):
        return history
    done = {"awaits_reset": False, "reset_requested": False, "boot_id": now.boot_id}
    return _with(replace(history, clean_since=None), fault=fault.model_copy(update=done))


def _asks_for_reset(found: list[Finding]) -> bool:
    return any(each.reason == RESET_REQUIRED for each in found)


def _evidence(found: list[Finding]) -> str:
    return "; ".join(each.message for each in found)[:500]


def _with(history: History, **changes: object) -> History:
    return replace(history, health=history.health.model_copy(update=changes))
