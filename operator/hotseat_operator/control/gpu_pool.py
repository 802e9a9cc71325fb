"""The cluster's GPUs as the policy sees them, and the moves that even out their load."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import is_leaving
from hotseat_operator.kube.pods.members import bounds
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.placement import rebalance
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_shared.sizes import parse_size

# How old the residents' usage may be. Working out every GPU for every placement would take quadratic time.
_FRESH_SECONDS = 3.0


@dataclass(frozen=True)
class _Known:
    # Its free host memory is the node's whole.
    site: GpuLoad
    host_memory: int
    pooled: bool
    open: bool
    until: float


class Sites:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[str, _Known] = {}

    def now(self, *, besides: Sequence[Object] = (), closed_too: bool = False) -> list[GpuLoad]:
        """The GPUs that take new replicas, or all of the pool, with their residents but for these Pods."""
        cluster, now, ignored = self._cluster, time.monotonic(), set(map(key_of, besides))
        kept = {
            name: each
            for name, each in self._known.items()
            if each.until > now and name not in cluster.unsettled
        }
        self._known = {name: kept.get(name) or self._look_at(name, now) for name in cluster.gpus}
        cluster.unsettled.clear()
        # A Pod that is to be replaced keeps its host memory until its successor is ready.
        taken = Counter[str]()
        for each in self._known.values():
            taken[each.site.node] += each.host_memory
        return [
            _less(each.site, ignored, taken[each.site.node])
            for each in self._known.values()
            if each.open or (each.pooled and closed_too)
        ]

    async def keep_balanced(self) -> None:
        """Runs until cancelled. A model's reconcile carries its move out."""
        cluster = self._cluster
        while True:
            await asyncio.sleep(rebalance.REVIEW_SECONDS)
            settled = {
                key: (model, size)
                for key, model in cluster.models.items()
                if rebalance.is_settled(model) and model.status.sizing and (size := model.status.sizing.size)
            }
            before = cluster.mover.move
            move = cluster.mover.review(self.now(), settled, time.monotonic())
            for each in {before, move} if move != before else ():
                if each:
                    cluster.model_queue.add(each.model)
            if move and move != before and (body := cluster.model_objects.objects.get(move.model)):
                await events.record(cluster.client, body, "Moving", move.why)

    def _look_at(self, name: str, now: float) -> _Known:
        cluster, gpu, residents, host_memory = self._cluster, self._cluster.gpus[name], [], 0
        for key, seat in cluster.fleet.arbiters[name].states.items():
            if (pod := cluster.pods.objects.get(key)) and not is_leaving(pod):
                placed = bounds(pod)
                residents.append(cluster.fleet.resident(seat.member, placed.floor, placed.overhead))
                host_memory += placed.host_memory // len(labels.gpus(pod))
        site = GpuLoad.of(gpu, residents, _allocatable(cluster.nodes.objects.get(gpu.status.node, {})))
        pooled = cluster.pooled(name) is not None
        return _Known(
            site, host_memory, pooled, pooled and cluster.takes_replicas(name), now + _FRESH_SECONDS
        )


def _less(site: GpuLoad, replicas: set[str], host_memory: int) -> GpuLoad:
    residents = (
        tuple(each for each in site.residents if each.name not in replicas) if replicas else site.residents
    )
    free = None if site.free_host_memory is None else site.free_host_memory - host_memory
    return replace(site, residents=residents, free_host_memory=free)


def _allocatable(node: Object) -> int | None:
    """Other workloads are not watched. Where they have taken the memory, the scheduler says so."""
    with contextlib.suppress(KeyError, ValueError):
        return parse_size(node["status"]["allocatable"]["memory"])
    return None
