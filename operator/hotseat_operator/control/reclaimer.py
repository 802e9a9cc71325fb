"""Takes host memory back from default pools for KV, when they keep a replica from being placed."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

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
    Budget,
    Ceiling,
    Holder,
    Shortage,
    Verdict,
    could_cover,
    first_to_yield,
    judge,
)

# The scheduler and a quota take a moment to see that a Pod has ended. They are believed once a budget has had
# the same replicas for this long.
SETTLE_SECONDS = 5.0
# A reclaim whose new replica has not started by then is given up, and its old one keeps its pool.
_LONGEST_SECONDS = 1800.0
# For this long, a replica whose reclaim was given up is spared, and a model that its own pool has harmed gets
# no other.
_REMEMBER_SECONDS = 600.0


@dataclass(frozen=True)
class Reclaim:
    """A replica's replacement by one that has no pool."""

    model: str
    replica: str
    # The successor takes the same GPUs.
    gpus: tuple[str, ...]
    # The replicas that the model had at the start. Any other is the successor.
    earlier: frozenset[str]
    until: float
    # The models that wait for the memory.
    claimants: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Harm:
    """A pool that has kept its own replica from running."""

    replica: str
    cause: str
    until: float


class Reclaimer:
    """Owns the reclaims that are under way, at most one in each budget.

    A reclaim begins in `claim`. The model controller carries it out: it counts the replica as outdated, and
    replaces it. Meanwhile the claimants start nothing, since they could take the memory that the successor
    needs. It ends in `review` once the successor runs, or in `give_up` if there can be none. To forget a
    reclaim is safe, since a model that is still short asks again. Read `rollout.py` next.
    """

    def __init__(self, fleet: Fleet, pool: GpuPool, admission: Admission, model_queue: WorkQueue) -> None:
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._model_queue = model_queue
        self._reclaims: dict[Budget, Reclaim] = {}
        # For each budget that was short, the replicas that it had, and since when.
        self._seen: dict[Budget, tuple[frozenset[str], float]] = {}
        # Until when each replica is spared.
        self._spared: dict[str, float] = {}
        self._harms: dict[str, _Harm] = {}

    def review(self) -> None:
        """Ends the reclaims that are done or overdue, and forgets what is old."""
        now = time.monotonic()
        for reclaim in list(self._reclaims.values()):
            running = any(self._fleet.report(each.name) for each in self.successors(reclaim))
            model = self._admission.models.get(reclaim.model)
            gone = self._fleet.replica(reclaim.replica) is None
            if now > reclaim.until:
                self.give_up(reclaim)
            elif model is None or (gone and (running or not desired_replicas(model))):
                self._end(reclaim)
        self._spared = {name: until for name, until in self._spared.items() if until > now}
        self._harms = {key: harm for key, harm in self._harms.items() if harm.until > now}

    def observe(self, shortage: Shortage) -> bool:
        """Notes who is in the shortage's budgets, and returns whether it is to be believed.

        It is not if it may be the trace of a replica that is leaving, or has only just left.
        """
        return shortage.certain or all(self._observe(budget) >= SETTLE_SECONDS for budget in shortage.missing)

    def mendable(
        self, model: ModelDeployment, shortage: Shortage, outdated: Collection[str] = ()
    ) -> list[Budget]:
        """Returns the budgets whose pools may be enough to mend the shortage, the nearest miss first."""
        return [
            budget
            for budget, least in sorted(shortage.missing.items(), key=lambda pair: pair[1])
            if budget in self._reclaims or could_cover(self._holders(budget, model, outdated), least)
        ]

    def claim(
        self,
        model: ModelDeployment,
        budget: Budget,
        missing: int,
        outdated: Collection[str],
        *,
        believed: bool,
    ) -> Verdict:
        """Asks for `missing` bytes of a budget's pools, and acts on the verdict.

        Of the model's own replicas that run an earlier spec, only those in `outdated` may be taken.
        """
        replicas, holders = self._replicas_in(budget), self._holders(budget, model, outdated)
        settled = believed and not any(self._is_rolling(each.model) for each in replicas.values())
        verdict = judge(holders, missing, under_way=budget in self._reclaims, settled=settled)
        if verdict is Verdict.BEGIN:
            replica = replicas[first_to_yield(holders, missing).name]
            earlier = frozenset(each.name for each in self._all_replicas() if each.model == replica.model)
            until = time.monotonic() + _LONGEST_SECONDS
            self._reclaims[budget] = Reclaim(replica.model, replica.name, replica.gpus, earlier, until)
            self._model_queue.add(replica.model)
        if verdict in (Verdict.BEGIN, Verdict.JOIN):
            self._reclaims[budget].claimants.add(model.key)
        return verdict

    def give_up(self, reclaim: Reclaim) -> None:
        """Lets the replica keep its pool for now, so that the claimants turn to another."""
        self._spared[reclaim.replica] = time.monotonic() + _REMEMBER_SECONDS
        self._end(reclaim)

    def do_without(self, replica: ReplicaRecord, cause: str) -> None:
        """Has the replica replaced, and gives its model's next replicas no pool."""
        self._harms[replica.model] = _Harm(replica.name, cause, time.monotonic() + _REMEMBER_SECONDS)

    def of(self, model: ModelDeployment) -> Reclaim | None:
        """Returns the reclaim in which one of the model's replicas gives up its pool."""
        return next((each for each in self._reclaims.values() if each.model == model.key), None)

    def successors(self, reclaim: Reclaim) -> list[ReplicaRecord]:
        return [
            each
            for each in self._all_replicas()
            if each.model == reclaim.model and each.name not in reclaim.earlier
        ]

    def counts(self, replica: ReplicaRecord, budget: Budget) -> bool:
        return replica.name in self._replicas_in(budget)

    def replaces(self, replica: ReplicaRecord) -> bool:
        """Whether the replica is to make way for one with no pool."""
        harm = self._harms.get(replica.model)
        reclaimed = any(each.replica == replica.name for each in self._reclaims.values())
        return reclaimed or (harm is not None and harm.replica == replica.name)

    def holds_back(self, model: ModelDeployment) -> bool:
        """A quota does not keep a successor's place, so there the whole namespace waits until that exists."""
        in_quota = self._reclaims.get(Budget("namespace", model.metadata.namespace))
        claims = any(model.key in each.claimants for each in self._reclaims.values())
        return (claims or (in_quota is not None and not self.successors(in_quota))) and not self.of(model)

    def ceilings(self, model: ModelDeployment) -> list[Ceiling]:
        if self.of(model):
            return [Ceiling(0, "the host memory that another replica needs")]
        return [Ceiling(0, harm.cause)] if (harm := self._harms.get(model.key)) else []

    def _end(self, reclaim: Reclaim) -> None:
        self._reclaims = {budget: each for budget, each in self._reclaims.items() if each is not reclaim}
        for key in (reclaim.model, *reclaim.claimants):
            self._model_queue.add(key)

    def _observe(self, budget: Budget) -> float:
        """Returns for how long the budget has had the same replicas, or -1 while one is leaving."""
        replicas, now = self._replicas_in(budget), time.monotonic()
        if budget not in self._seen or self._seen[budget][0] != replicas.keys():
            self._seen[budget] = (frozenset(replicas), now)
        return -1 if any(each.leaving for each in replicas.values()) else now - self._seen[budget][1]

    def _holders(self, budget: Budget, claimant: ModelDeployment, outdated: Collection[str]) -> list[Holder]:
        replicas = self._replicas_in(budget).values()
        return [self._holder(each, claimant) for each in replicas if self._may_yield(each, outdated)]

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

    def _is_rolling(self, key: str) -> bool:
        """Whether one of the model's replicas is being replaced. That gives memory back when it ends."""
        if (model := self._admission.models.get(key)) is None:
            return False
        surplus = model.status.replica_count > desired_replicas(model)
        return bool(self.of(model)) or (surplus and holds(model.status.conditions, "Progressing"))

    def _replicas_in(self, budget: Budget) -> dict[str, ReplicaRecord]:
        if budget.kind == "namespace":
            return {
                each.name: each for each in self._all_replicas() if each.model.startswith(f"{budget.name}/")
            }
        gpus = (name for name, gpu in self._pool.gpus.items() if gpu.status.node == budget.name)
        return {each.name: each for gpu in gpus for each in self._fleet.replicas_on(gpu)}

    def _all_replicas(self) -> list[ReplicaRecord]:
        return [each for gpu in self._pool.gpus for each in self._fleet.replicas_on(gpu)]
