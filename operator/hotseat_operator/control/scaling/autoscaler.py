"""Watches the requests of models with `spec.autoscaling`, and decides each one's number of replicas."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hotseat_operator.api.model_deployment import Autoscaling, ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.lifecycle.autoscaling import (
    SAMPLE_SECONDS,
    Traffic,
    is_starting,
    least_replicas,
    useful_replicas,
    wanted_replicas,
)
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, desired_replicas

# A model that has fewer replicas than its traffic calls for looks for a place this often.
_RETRY_SECONDS = 5.0


@dataclass
class _Watched:
    uid: str | None
    count: int
    traffic: Traffic
    # What its traffic called for when it was last reconciled.
    wanted: int = 0
    # Its owner has been told that there is no place for more.
    told: bool = False
    replicas: tuple[str, ...] = ()
    # Since the last sample: the most requests that it has had at once, and whether it has had any work.
    most: int = 0
    used: bool = False


class Autoscaler:
    """Owns the recent traffic of each autoscaled model that has replicas. A model at zero costs it nothing.

    The count itself is kept in the model's status. The traffic is safe to lose, since replicas then only stay
    longer. `policy/lifecycle/autoscaling.py` has the rules.
    """

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        admission: Admission,
        model_queue: WorkQueue,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._runtime = runtime
        self._fleet = fleet
        self._models = admission.models
        self._queue = model_queue
        self._clock = clock
        self._watched: dict[str, _Watched] = {}
        fleet.subscribe(self._fleet_changed)

    def wake(self, key: str) -> None:
        """Takes a gateway's word that it holds a request for the model."""
        if (model := self._models.get(key)) and (terms := _terms(model)):
            watched = self._watch(model, terms)
            watched.traffic = watched.traffic.needing(terms, 1, self._clock())
            if not watched.count:
                self._queue.add(key)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            self.sample()

    def sample(self) -> None:
        """Notes each model's requests, and queues those whose traffic calls for another count."""
        now = self._clock()
        for key, watched in list(self._watched.items()):
            if not (model := self._models.get(key)) or not (terms := _terms(model)):
                del self._watched[key]
                continue
            self._count_requests(watched)
            watched.traffic = watched.traffic.sampled(terms, watched.most, now)
            if watched.used or (watched.count and is_starting(model.status)):
                watched.traffic = watched.traffic.needing(terms, 1, now)
            watched.most, watched.used = 0, False
            if (wanted := wanted_replicas(terms, watched.count, watched.traffic, now)) != watched.count:
                self._queue.add(key, _RETRY_SECONDS if wanted == watched.wanted else 0.0)
            elif not (wanted or model.status.desired_replicas):
                del self._watched[key]

    async def decide(
        self, model: ModelDeployment, replicas: Sequence[ReplicaFacts], places: Callable[[], int]
    ) -> int | None:
        """Returns the model's `status.desiredReplicas`. `places` counts where another replica would help."""
        if (terms := _terms(model)) is None:
            self._watched.pop(model.key, None)
            return None
        watched = self._watch(model, terms)
        watched.replicas = tuple(record.name for record in self._runtime.replicas(model))
        before = watched.count
        wanted = watched.wanted = wanted_replicas(terms, before, watched.traffic, self._clock())
        spare = places() if wanted > least_replicas(terms) else 0
        count = watched.count = useful_replicas(terms, before, wanted, replicas, spare)
        if count != before:
            message = f"it goes from {before} to {count} replicas: {_why(terms, before, count, wanted)}"
            await self._runtime.announce(model, "Scaled", message, routine=True)
        is_held_back = wanted > count == before and not spare
        if is_held_back and not watched.told:
            message = f"its requests call for {wanted} replicas, but on no GPU would another shorten waits"
            await self._runtime.announce(model, "NotScaled", message, routine=True)
        watched.told = is_held_back
        return count

    def _watch(self, model: ModelDeployment, terms: Autoscaling) -> _Watched:
        watched = self._watched.get(model.key)
        if watched is None or watched.uid != model.metadata.uid:
            count = desired_replicas(model)
            watched = _Watched(model.metadata.uid, count, Traffic.assumed(terms, count, self._clock()))
            self._watched[model.key] = watched
        return watched

    def _fleet_changed(self, gpu: str, replicas: list[str]) -> None:
        """A short request may come and go between two samples."""
        for record in filter(None, map(self._fleet.replica, replicas if self._watched else ())):
            if watched := self._watched.get(record.model):
                self._count_requests(watched)

    def _count_requests(self, watched: _Watched) -> None:
        demands = [report.demand for report in map(self._fleet.report, watched.replicas) if report]
        # A batch fills idle time, so its lines keep one replica, and call for more only once they are due.
        watched.most = max(watched.most, sum(demand.interactive + demand.due for demand in demands))
        watched.used |= any(demand.requests for demand in demands)


def _terms(model: ModelDeployment) -> Autoscaling | None:
    """`replicas: 0` turns a model off, as it does one under a HorizontalPodAutoscaler."""
    return model.spec.autoscaling if model.spec.replicas else None


def _why(terms: Autoscaling, before: int, count: int, wanted: int) -> str:
    if not terms.min_replicas <= before <= terms.most_replicas:
        return "spec.autoscaling has changed"
    if count > before:
        return f"it has over {terms.target_requests} requests for each" if before else "a request has come"
    if count < wanted:
        return "one was lost, and on no GPU would another shorten waits"
    return f"it has needed no more for {terms.scale_down_after}"
