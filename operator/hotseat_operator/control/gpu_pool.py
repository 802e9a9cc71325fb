"""The GPUs as the model controller sees them: which can be used, and what is placed on each."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.runtime import Availability, GpuProvider
from hotseat_operator.policy import cordon
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident

# A GPU's load is cached for this long. Working out every GPU for every placement would take quadratic time.
_FRESH_SECONDS = 3.0
# A GPU that has left the pool is expected back for this long.
_RETURNING_SECONDS = 30.0
_UNKNOWN = Availability(pooled=False, node_in_pool=False)


@dataclass(frozen=True)
class _Cached:
    # Its `free_host_memory` is all that the node has.
    load: GpuLoad
    # What the GPU's replicas take of that, and what each of them could not do without.
    host_memory: int
    host_needs: frozenset[int]
    # It is pooled, or was until its node was drained.
    ours: bool
    takes_replicas: bool
    until: float


class GpuPool:
    """Joins the provider's GPUs with the fleet's replicas, and owns a cache of each GPU's load.

    `Triggers` tells it what has changed. The controllers only read it.
    """

    def __init__(self, provider: GpuProvider, fleet: Fleet) -> None:
        self.provider = provider
        self._fleet = fleet
        self._cache: dict[str, _Cached] = {}
        # For each pooled GPU, all that a model's reconcile depends on, as it was last seen.
        self._offers: dict[str, object] = {}
        self._left_at: dict[str, float] = {}

    @property
    def gpus(self) -> Mapping[str, SharedGPU]:
        return self.provider.gpus

    def availability(self, name: str) -> Availability:
        return self.provider.availability(self.gpus[name]) if name in self.gpus else _UNKNOWN

    def takes_replicas(self, name: str) -> bool:
        """Whether a new replica may go to the GPU."""
        now = self.availability(name)
        if not now.pooled or now.injection_fails or now.cut_off or now.draining:
            return False
        return cordon.takes_replicas(self.gpus[name]) and self._fleet.lease(name) is not None

    def returning(self) -> list[SharedGPU]:
        """Returns the GPUs that have only just lost their reservation, which is being made again."""
        horizon = time.monotonic() - _RETURNING_SECONDS
        self._left_at = {name: when for name, when in self._left_at.items() if when > horizon}
        left = {name: self.availability(name) for name in self._left_at}
        return [
            self.gpus[name]
            for name, now in left.items()
            if now.node_in_pool and not (now.pooled or now.draining)
        ]

    def loads(self, *, without: Collection[str] = (), closed_too: bool = False) -> list[GpuLoad]:
        """Returns the GPUs that take new replicas, or those that are closed too, `without` these replicas."""
        now = time.monotonic()
        fresh = {name: cached for name, cached in self._cache.items() if cached.until > now}
        self._cache = {name: fresh.get(name) or self._look_at(name, now) for name in self.gpus}
        # A replica that is to be replaced keeps its host memory until its successor is ready.
        taken, returning, needs = Counter[str](), Counter[str](), defaultdict[str, set[int]](set)
        for cached in self._cache.values():
            taken[cached.load.node] += cached.host_memory
            needs[cached.load.node] |= cached.host_needs
        for replica in filter(None, map(self._fleet.replica, without)):
            gpus = [self.gpus[name] for name in replica.gpus if name in self.gpus]
            if replica.leaving or not gpus:
                continue
            # An evicted one does not, since its worker has ended, and it leaves before its successor starts.
            if any(map(cordon.eviction, gpus)):
                taken[gpus[0].status.node] -= replica.bounds.host_memory
            else:
                returning[gpus[0].status.node] += replica.bounds.host_memory
        loads = (
            cached.load
            for cached in self._cache.values()
            if cached.takes_replicas or (cached.ours and closed_too)
        )
        return [
            _less(load, without, taken[load.node], needs[load.node], returning[load.node]) for load in loads
        ]

    def loads_of(self, names: Iterable[str], without: Collection[str]) -> list[GpuLoad]:
        """Returns these GPUs `without` the named replicas. It does not work out what their node has left."""
        loads = (self._look_at(name, 0.0).load for name in names if name in self.gpus)
        return [_less(load, without, 0, set(), 0) for load in loads]

    def invalidate(self, names: Iterable[str]) -> None:
        """Forgets the load of GPUs whose replicas have changed."""
        for name in names:
            self._cache.pop(name, None)

    def refresh(self, name: str) -> bool:
        """Looks at a GPU again. Returns whether it has changed in a way that matters to models."""
        before, offer = self._offers.pop(name, None), self._offer(name)
        if offer:
            self._offers[name] = offer
        elif before:
            self._left_at[name] = time.monotonic()
        if offer != before:
            self.invalidate([name])
        return offer != before

    def _offer(self, name: str) -> object:
        if not (now := self.availability(name)).pooled:
            return None
        gpu = self.gpus[name]
        return (
            gpu.metadata.labels,
            gpu.status.capacity_bytes,
            cordon.keeps_replicas(gpu),
            cordon.eviction(gpu),
            self.takes_replicas(name),
            now.cut_off,
            now.injection,
        )

    def _look_at(self, name: str, now: float) -> _Cached:
        gpu, availability = self.gpus[name], self.availability(name)
        staying = [replica for replica in self._fleet.replicas_on(name) if not replica.leaving]
        residents = list(map(self._resident, staying))
        return _Cached(
            load=GpuLoad.of(gpu, residents, self.provider.host_memory(gpu.status.node)),
            host_memory=sum(replica.bounds.host_memory // len(replica.gpus) for replica in staying),
            host_needs=frozenset(replica.bounds.host_needs for replica in staying),
            ours=availability.pooled or availability.draining,
            takes_replicas=self.takes_replicas(name),
            until=now + _FRESH_SECONDS,
        )

    def _resident(self, replica: ReplicaRecord) -> Resident:
        # An adapter of a high rank makes the slots larger than they were placed for.
        report = self._fleet.report(replica.name) if replica.bounds.adapted else None
        reported = report.footprint.minimum if report and report.footprint else 0
        return Resident(
            model=replica.model,
            floor=max(replica.bounds.floor, reported),
            always_awake=replica.terms.always_awake,
            name=replica.name,
            overhead=replica.bounds.overhead,
            usage=self._fleet.usage(replica.name),
            multi_gpu=len(replica.gpus) > 1,
            usual=replica.bounds.usual,
        )


def _less(load: GpuLoad, replicas: Collection[str], taken: int, needs: set[int], returning: int) -> GpuLoad:
    residents = load.residents
    if replicas:
        residents = tuple(each for each in residents if each.name not in replicas)
    free = None if load.free_host_memory is None else load.free_host_memory - taken
    return replace(
        load,
        residents=residents,
        free_host_memory=free,
        host_needs=tuple(needs),
        returning_host_memory=returning,
    )
