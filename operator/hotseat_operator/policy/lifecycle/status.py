"""A model's status, from what is known of its replicas and of what stands in its way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hotseat_engine.contract import TEXT_ONLY, AdapterReport, AdapterState, Footprint, Problem, Report, State
from hotseat_operator.api.conditions import Condition, headline, stamped
from hotseat_operator.api.model_deployment import (
    PENDING,
    AdapterStatus,
    ModelDeployment,
    ReplicaStatus,
    Status,
)
from hotseat_operator.policy.lifecycle.progress import judge
from hotseat_shared.sizes import format_size, parse_size

# The states, from the quickest to answer a request to the slowest.
_SPEED = [State.AWAKE, State.DOZING, State.ASLEEP, State.STOPPED, State.LOADING, State.PENDING, State.FAILED]
SIZING = Problem("Sizing", "reading the model's config and sizes", transient=True)
SIZING_QUEUED = Problem(
    "SizingQueued", "it is sized after other models, or when a request comes", transient=True
)
UPGRADE_QUEUED = Problem("UpgradeQueued", "it is upgraded after others on its GPU", transient=True)
RESERVING = Problem("Reserving", "a GPU has lost its reservation, which is being made again", transient=True)
PROBING = Problem("Probing", "a probe Pod is finding out how its node gives a Pod a GPU", transient=True)
MAKING_ROOM = Problem(
    "MakingRoom",
    "a replica is being replaced by one with no pool for KV, to free host memory",
    transient=True,
)
_STARTING = Problem("Starting", "its engine is starting")
# The reasons that pass without anyone's help.
_PASSING = (SIZING, SIZING_QUEUED, RESERVING, PROBING, UPGRADE_QUEUED, MAKING_ROOM, _STARTING)
UNDER_WAY = {*(each.reason for each in _PASSING), "Loading"}
# The state of a model that autoscaling has taken to zero, and the reason for which it is ready.
IDLE = "Idle"
# The reason for which a model is degraded while any of its adapters has failed.
ADAPTER_FAILURE = "AdapterFailed"
# The status is written at every swap, and hundreds of adapters may fail at once.
LONGEST_ADAPTER_MESSAGE = 600
# An engine that keeps ending is started again after a pause, which a request may as well wait for.
RESTARTING = {"CrashLoopBackOff", "EngineExited"}
# A replica that has one of these has not failed: its node cannot take it, and another may.
_UNSCHEDULED = {"Unschedulable", "NoHostMemory", "OutOfmemory"}


@dataclass(frozen=True)
class ReplicaFacts:
    """One replica as the lifecycle's decisions see it: its record, its last report and its GPUs' state."""

    name: str
    gpus: tuple[str, ...]
    # Where it takes requests, or None while it takes none.
    url: str | None
    report: Report | None
    grant: int
    # It runs the present spec and release on GPUs in service, and is not being moved.
    current: bool = True
    # It would be current, but an earlier release started it.
    awaits_upgrade: bool = False
    # It would be current, if the last working revision were the present one.
    fallback: bool = False
    # Why its Pod or process is not running.
    trouble: Problem | None = None
    # It is set while the replica keeps missing its maxWait.
    lateness: Problem | None = None
    # It has been ready at some time.
    has_served: bool = False
    # It never gives way, so it and its predecessor or successor cannot both have room.
    crowds: bool = False
    # One of its GPUs that is out of service.
    closed_gpu: str | None = None
    # That GPU is faulty, so the replica has no worker, and refuses requests with the reason.
    evicted: bool = False
    # It was placed with a vision tower.
    images: bool = False
    # See `ReplicaStatus.served_names`.
    served_names: list[str] | None = None

    @property
    def ready(self) -> bool:
        return bool(self.url and self.report and self.report.loaded and self.report.state != State.FAILED)

    @property
    def adapters(self) -> tuple[AdapterReport, ...]:
        return (self.report and self.report.adapters) or ()

    @property
    def state(self) -> State:
        return self.report.state if self.report else State.PENDING

    @property
    def interrupted(self) -> bool:
        """Whether it has served and should again, as when its link is down or its front is restarting."""
        return self.has_served and not self.ready and self.state != State.FAILED

    @property
    def has_worked(self) -> bool:
        """Whether it serves, or can be expected to again."""
        return self.ready or self.interrupted

    @property
    def failed(self) -> bool:
        """Whether it is of no use, and waiting is unlikely to change that."""
        return not self.has_worked and self.why_not_ready.reason not in UNDER_WAY | _UNSCHEDULED

    @property
    def why_not_ready(self) -> Problem:
        report = self.report
        if report is None:
            return self.trouble or _STARTING
        if report.state == State.FAILED and report.problem:
            return report.problem
        waits = "waiting for its turn to load" if report.state == State.PENDING else "loading its weights"
        return Problem("Loading", report.progress or waits)


@dataclass(frozen=True)
class Idle:
    """What a replica of a model at zero would serve."""

    task: str
    max_model_len: int
    images: bool


def awaited_adapters(replica: ReplicaFacts, replicas: list[ReplicaFacts]) -> list[str]:
    """Returns the adapters that it has to load before it can take an outdated replica's place.

    A failure that may pass, such as the hub's, counts if an outdated replica serves that adapter.
    """
    kept = (each for old in replicas if old.ready and not old.current for each in old.adapters)
    served = {each.adapter.name for each in kept if each.state == AdapterState.READY}
    return [
        each.adapter.name
        for each in replica.adapters
        if each.state == AdapterState.LOADING
        or (each.problem and each.problem.transient and each.adapter.name in served)
    ]


def desired_replicas(model: ModelDeployment) -> int:
    """Returns how many replicas the model should have now. Nothing else reads `spec.replicas` to decide."""
    terms, status = model.spec.autoscaling, model.status
    if terms is None or not model.spec.replicas:
        return model.spec.replicas
    # Autoscaling begins with the replicas that are there.
    decided = status.replica_count if status.desired_replicas is None else status.desired_replicas
    return min(max(decided, terms.min_replicas), terms.most_replicas)


def lowered_min_memory(model: ModelDeployment, footprint: Footprint) -> str | None:
    """Says so if the model asks for more memory than a replica with this footprint could fill."""
    asked = model.spec.gpu.min_memory
    if asked is None or parse_size(asked) <= footprint.maximum:
        return None
    return (
        f"gpu.minMemory of model {model.metadata.name} is lowered from {format_size(parse_size(asked))} to "
        f"{format_size(footprint.maximum)}, which is all that a full batch of its longest requests can use"
    )


def speed(state: str) -> int:
    """Ranks a replica's state by how soon it can answer a request. Lower is sooner."""
    return _SPEED.index(State(state)) if state in _SPEED else len(_SPEED)


def summarize(
    model: ModelDeployment,
    replicas: list[ReplicaFacts],
    *,
    unplaced: Problem | None,
    unexposed: Problem | None = None,
    lessened: Problem | None = None,
    task: str | None = None,
    adapters: Sequence[AdapterStatus] = (),
    unready_adapters: Mapping[str, list[str]] | None = None,
    release: str = "",
    changing: bool = False,
    unrestored: Problem | None = None,
    draining: Sequence[ReplicaFacts] = (),
    idle: Idle | None = None,
) -> Status:
    """Returns the model's status.

    `unplaced` is why a replica could not be started, `unexposed` is why the model has no Service, and
    `lessened` is why it runs with less than it should have. `unready_adapters` goes by replica.
    `task` is that of the present spec. The last one stands until it is known, and while only outdated
    replicas serve, since the gateway goes by it. The model is `changing` while its last working revision is
    not the present one, and `unrestored` is why a replica of that could not be started. It is `idle` if it
    is at zero, and a request would start a replica.
    """
    wanted = desired_replicas(model)
    ready = [replica for replica in replicas if replica.ready]
    done = sum(replica.current for replica in ready) >= wanted
    unready = [replica.why_not_ready for replica in replicas if replica.current and not replica.ready]
    # Until a replica is ready, requests depend on those that are placed. `Scheduled` covers the others.
    causes = [cause for cause in (unexposed, None if unready and not ready else unplaced, *unready) if cause]
    # A cause that needs a person is shown in preference to one that will pass.
    cause = min(causes, key=lambda each: each.reason in UNDER_WAY, default=None)
    if cause is None and not done:
        cause = _STARTING
    stalled = cause if cause and cause.reason not in UNDER_WAY else None
    if ready and stalled:
        adapters = [_stalled(each, stalled) if each.state == PENDING else each for each in adapters]
    elif ready and not cause:
        cause = _adapters_loading(adapters, replicas)
    faults = [replica.report.problem for replica in ready if replica.report and replica.report.problem]
    faults += [replica.lateness for replica in ready if replica.lateness]
    faults += filter(None, [stalled, _adapters_failed(adapters), lessened])
    # A missing vision tower lasts, and must not hide what is new.
    fault = min(faults, key=lambda each: each.reason == TEXT_ONLY, default=None)
    lengths = [r.report.footprint.max_model_len for r in replicas if r.report and r.report.footprint]

    if task is None or (ready and not any(replica.current for replica in ready)):
        task = model.status.task or task
    if idle:
        task, lengths = idle.task, [idle.max_model_len]
    elif model.spec.scales_to_zero and wanted and not lengths and model.status.max_model_len:
        # Its length stays listed while its first replica starts.
        lengths = [model.status.max_model_len]

    # While the last working revision is on its way back, requests should wait for it, whatever else fails.
    returning = [replica.why_not_ready for replica in replicas if replica.fallback and not replica.ready]
    hopes = (each for each in (*returning, unrestored) if each and each.reason in UNDER_WAY)
    awaited = next(hopes, unrestored or cause) if stalled and not (ready or unexposed) else cause
    progress = judge(
        model,
        release,
        cause or _adapters_failed(adapters),
        under_way=cause is not None and not stalled,
        changing=changing,
        retrying=not stalled and any(_is_retrying(model, replica) for replica in replicas),
    )
    footprints = (r.report.footprint for r in replicas if r.current and r.report and r.report.footprint)
    lowered = next(filter(None, (lowered_min_memory(model, footprint) for footprint in footprints)), "")

    if ready and not unexposed:
        is_ready = Condition.of("Ready", True, "Ready", f"{len(ready)} of {wanted} replicas can serve")
    elif idle and not unexposed:
        is_ready = Condition.of("Ready", True, IDLE, "it has no replica, and the next request starts one")
    else:
        is_ready = _because("Ready", False, awaited or Problem("ScaledToZero", "spec.replicas is 0"))
    conditions = [
        is_ready,
        _because("Scheduled", False, unplaced)
        if unplaced
        else Condition.of("Scheduled", True, "Scheduled", lowered),
        _because("Progressing", awaited.reason in UNDER_WAY, awaited)
        if awaited
        else Condition.of("Progressing", False, "Complete"),
        _degraded(fault if ready or idle else None),
    ]
    conditions = stamped(conditions, model.status.conditions, model.metadata.generation) + progress.conditions
    news = headline(conditions)
    return Status(
        observed_generation=model.metadata.generation,
        observed_release=release,
        rollout=progress.rollout,
        reason=news.reason if news else None,
        message=news.message if news else None,
        task=task,
        images=all(replica.images for replica in replicas) if replicas else idle and idle.images,
        max_model_len=min(lengths, default=None),
        state=min((replica.state for replica in replicas), key=speed, default=IDLE if idle else None),
        conditions=conditions,
        replicas=[
            _replica_status(replica, (unready_adapters or {}).get(replica.name, [])) for replica in replicas
        ],
        draining=[_replica_status(replica, []) for replica in draining],
        adapters=list(adapters),
        replica_count=len(replicas),
    )


def _is_retrying(model: ModelDeployment, replica: ReplicaFacts) -> bool:
    """Whether a new replica has failed before, though between two tries it only seems to be starting."""
    if not replica.current or replica.has_worked:
        return False
    if replica.report:
        return bool(replica.report.crashes)
    known = any(each.pod == replica.name for each in model.status.replicas)
    return known and any(condition.reason in RESTARTING for condition in model.status.conditions)


def _because(type: str, holds: bool, cause: Problem) -> Condition:
    return Condition.of(type, holds, cause.reason, cause.message)


def _degraded(cause: Problem | None) -> Condition:
    return _because("Degraded", True, cause) if cause else Condition.of("Degraded", False, "AsExpected")


def _stalled(adapter: AdapterStatus, cause: Problem) -> AdapterStatus:
    """An adapter that waits for a new replica fails for as long as that cannot start."""
    message = f"it needs a new replica, and {cause.message}"[:LONGEST_ADAPTER_MESSAGE]
    return adapter.model_copy(
        update={"state": AdapterState.FAILED, "reason": cause.reason, "message": message}
    )


def _adapters_loading(adapters: Sequence[AdapterStatus], replicas: list[ReplicaFacts]) -> Problem | None:
    awaited = {name for new in replicas if new.current for name in awaited_adapters(new, replicas)}
    names = [
        each.name
        for each in adapters
        if each.state in (PENDING, AdapterState.LOADING) or each.name in awaited
    ]
    return Problem("Loading", f"loading {_some(names)}") if names else None


def _adapters_failed(adapters: Sequence[AdapterStatus]) -> Problem | None:
    failed = [each for each in adapters if each.reason]
    if not failed:
        return None
    return Problem(ADAPTER_FAILURE, f"{_some([each.name for each in failed])} failed: {failed[0].message}")


def _some(names: list[str]) -> str:
    return f"adapter {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _replica_status(replica: ReplicaFacts, unready_adapters: list[str]) -> ReplicaStatus:
    footprint = replica.report.footprint if replica.report else None
    return ReplicaStatus(
        pod=replica.name,
        gpus=list(replica.gpus),
        state=replica.state,
        grant_bytes=replica.grant,
        kv_offloading_bytes=footprint.host_kv * len(replica.gpus) if footprint else None,
        requests=replica.report.demand.requests if replica.report else 0,
        url=replica.url,
        has_served=replica.has_served or replica.ready,
        unready_adapters=unready_adapters,
        served_names=replica.served_names,
    )
