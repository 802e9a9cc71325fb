"""Takes host memory back from default pools for KV, when they keep a replica from being placed."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from hotseat_operator.api.conditions import holds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.policy.lifecycle.inputs import engine_inputs
from hotseat_operator.policy.lifecycle.status import desired_replicas
from hotseat_operator.policy.placement.host_pool import (
    REQUEST_UNIT,
    Budget,
    Ceiling,
    Holder,
    Shortage,
    first_to_yield,
)

# The scheduler and a quota take a moment to see that a Pod has ended. They are believed once a budget has had
# the same replicas for this long.
SETTLE_SECONDS = 5.0
# A reclaim whose new replica has not started by then is given up, and its old one keeps its pool.
_LONGEST_SECONDS = 1800.0
# After a pool has kept a model's own replica from running, its new replicas get none for this long.
_POOLLESS_SECONDS = 600.0


@dataclass(frozen=True)
class Reclaim:
    """A replica's replacement by one that has no pool."""

    model: str
    replica: str
    # The successor takes the same GPUs.
    gpus: tuple[str, ...]
    # The replicas that the model had at the start. Any other is the successor.
    earlier: frozenset[str]
    # The models that wait for the memory.
    claimants: frozenset[str]
    until: float


class Reclaimer:
    """Owns the reclaims that are under way, at most one in each budget.

    The model controller carries one out: it counts the replica as outdated, and replaces it. Meanwhile the
    claimants start nothing, since they could take the memory that the successor needs. To forget a reclaim is
    safe, since a model that is still short asks again. Read `rollout.py` next.
    """

    def __init__(self, fleet: Fleet, pool: GpuPool, admission: Admission, model_queue: WorkQueue) -> None:
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._model_queue = model_queue
        self._reclaims: dict[Budget, Reclaim] = {}
        # For each budget that was short, the replicas that it had, and since when.
        self._seen: dict[Budget, tuple[frozenset[str], float]] = {}
        # The replicas whose reclaim was given up.
        self._spared: set[str] = set()
        self._poolless: dict[str, tuple[Ceiling, float]] = {}

    def review(self) -> None:
        """Ends the reclaims that are done or overdue, and queues the models that have waited for them."""
        now = time.monotonic()
        for budget, reclaim in list(self._reclaims.items()):
            running = any(self._fleet.report(each.name) for each in self._successors(reclaim))
            model = self._admission.models.get(reclaim.model)
            gone = self._fleet.replica(reclaim.replica) is None
            if now > reclaim.until or model is None or (gone and (running or not desired_replicas(model))):
                del self._reclaims[budget]
                self._spared = set(filter(self._fleet.replica, {*self._spared, reclaim.replica}))
                for key in (reclaim.model, *reclaim.claimants):
                    self._model_queue.add(key)
        self._poolless = {key: each for key, each in self._poolless.items() if each[1] > now}

    def of(self, model: ModelDeployment) -> Reclaim | None:
        """Returns the reclaim in which one of the model's replicas gives up its pool."""
        return next((each for each in self._reclaims.values() if each.model == model.key), None)

    def holds_back(self, model: ModelDeployment) -> bool:
        """A quota does not keep a successor's place, so there the whole namespace waits."""
        in_quota = Budget("namespace", model.metadata.namespace) in self._reclaims
        claims = any(model.key in each.claimants for each in self._reclaims.values())
        return (in_quota or claims) and not self.of(model)

    def ceilings(self, model: ModelDeployment) -> list[Ceiling]:
        if self.of(model):
            return [Ceiling(0, "the host memory that another replica needs")]
        return [self._poolless[model.key][0]] if model.key in self._poolless else []

    def do_without(self, model: ModelDeployment, cause: str) -> None:
        """Gives the model's next replicas no pool."""
        self._poolless[model.key] = (Ceiling(0, cause), time.monotonic() + _POOLLESS_SECONDS)

    def is_believed(self, shortage: Shortage) -> bool:
        """Whether the shortage is more than the trace of a replica that is leaving, or has only just left."""
        return shortage.certain or all(map(self._is_calm, shortage.missing))

    def could_mend(self, model: ModelDeployment, shortage: Shortage) -> bool:
        """Whether the replica would have room, once pools have yielded."""
        return not self.of(model) and any(
            budget in self._reclaims or self._next_to_yield(budget, missing, model, ())
            for budget, missing in shortage.missing.items()
        )

    def claim(self, model: ModelDeployment, shortage: Shortage, outdated: Collection[str]) -> bool:
        """Begins, joins or awaits a reclaim that mends the shortage. Returns False if no pool is in the way.

        Of the model's own replicas that run an earlier spec, only those in `outdated` may be taken.
        """
        for budget, missing in sorted(shortage.missing.items(), key=lambda pair: pair[1] or 0):
            if reclaim := self._reclaims.get(budget):
                self._reclaims[budget] = replace(reclaim, claimants=reclaim.claimants | {model.key})
                return True
            if replica := self._next_to_yield(budget, missing, model, outdated):
                # A rollout gives memory back when it ends, which may be enough.
                rolling = any(self._is_rolling(each.model) for each in self._replicas_in(budget).values())
                if not rolling and (shortage.certain or self._is_calm(budget)):
                    self._begin(budget, replica, model)
                return True
        return False

    def must_go_first(self, reclaim: Reclaim, shortage: Shortage) -> bool:
        """Whether the successor can start only once the replica has left, and is sure to have room then."""
        replica = self._fleet.replica(reclaim.replica)
        if replica is None or any(
            not isinstance(each.trouble, Shortage) for each in self._successors(reclaim)
        ):
            return False
        return any(
            replica.name in self._replicas_in(budget)
            and (missing or 0) <= replica.bounds.host_memory + REQUEST_UNIT
            for budget, missing in shortage.missing.items()
        )

    def _begin(self, budget: Budget, replica: ReplicaRecord, claimant: ModelDeployment) -> None:
        if self.of(self._admission.models[replica.model]):
            return
        earlier = frozenset(each.name for each in self._all_replicas() if each.model == replica.model)
        until = time.monotonic() + _LONGEST_SECONDS
        self._reclaims[budget] = Reclaim(
            replica.model, replica.name, replica.gpus, earlier, frozenset([claimant.key]), until
        )
        self._model_queue.add(replica.model)

    def _next_to_yield(
        self, budget: Budget, missing: int | None, claimant: ModelDeployment, outdated: Collection[str]
    ) -> ReplicaRecord | None:
        replicas = self._replicas_in(budget)
        able = (each for each in replicas.values() if self._may_yield(each, outdated))
        holder = first_to_yield([self._holder(each, claimant) for each in able], missing)
        return replicas[holder.name] if holder else None

    def _may_yield(self, replica: ReplicaRecord, outdated: Collection[str]) -> bool:
        """Another model's replica of an earlier spec may not, since nothing says that its new spec runs."""
        model = self._admission.models.get(replica.model)
        if model is None or replica.leaving or replica.name in self._spared or not replica.bounds.reclaimable:
            return False
        return replica.name in outdated or replica.inputs == engine_inputs(model)

    def _holder(self, replica: ReplicaRecord, claimant: ModelDeployment) -> Holder:
        bounds, report = replica.bounds, self._fleet.report(replica.name)
        ready = report is not None and report.loaded
        return Holder(
            replica.name, bounds.reclaimable, bounds.host_needs, ready, replica.model == claimant.key
        )

    def _is_calm(self, budget: Budget) -> bool:
        replicas, now = self._replicas_in(budget), time.monotonic()
        if any(each.leaving for each in replicas.values()):
            return False
        if budget not in self._seen or self._seen[budget][0] != replicas.keys():
            self._seen[budget] = (frozenset(replicas), now)
        return now - self._seen[budget][1] >= SETTLE_SECONDS

    def _is_rolling(self, key: str) -> bool:
        """Whether the model has a replica too many, whose successor is on its way."""
        model = self._admission.models.get(key)
        if model is None or not holds(model.status.conditions, "Progressing"):
            return False
        return model.status.replica_count > desired_replicas(model)

    def _successors(self, reclaim: Reclaim) -> list[ReplicaRecord]:
        return [
            each
            for each in self._all_replicas()
            if each.model == reclaim.model and each.name not in reclaim.earlier
        ]

    def _replicas_in(self, budget: Budget) -> dict[str, ReplicaRecord]:
        if budget.kind == "namespace":
            return {
                each.name: each for each in self._all_replicas() if each.model.startswith(f"{budget.name}/")
            }
        gpus = (name for name, gpu in self._pool.gpus.items() if gpu.status.node == budget.name)
        return {each.name: each for gpu in gpus for each in self._fleet.replicas_on(gpu)}

    def _all_replicas(self) -> list[ReplicaRecord]:
        return [each for gpu in self._pool.gpus for each in self._fleet.replicas_on(gpu)]
