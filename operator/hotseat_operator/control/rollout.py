"""Brings a model's replicas in line with its spec: it retires some, and starts others."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.placer import Placer
from hotseat_operator.control.replica_facts import Replicas
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.control.sizer import Sizer
from hotseat_operator.policy.lifecycle.rollout import to_retire, to_start
from hotseat_operator.policy.lifecycle.status import UPGRADE_QUEUED, desired_replicas
from hotseat_operator.policy.placement.choice import Placement


@dataclass(frozen=True)
class Rollout:
    """One model's rollout, for one reconcile. It carries out what `policy/lifecycle/rollout.py` decides."""

    model: ModelDeployment
    runtime: Runtime
    fleet: Fleet
    pool: GpuPool
    replicas: Replicas
    sizer: Sizer
    placer: Placer
    # All models' replicas are placed one at a time, so that each placement sees those before it.
    placing: asyncio.Lock
    # Why none of the model's replicas can be started.
    obstacle: Problem | None

    async def advance(self) -> Problem | None:
        """Returns why a replica that is missing could not be started."""
        await self._stop_broken()
        await self._retire()
        return self.obstacle or await self._fill()

    async def _stop_broken(self) -> None:
        for replica in self.runtime.replicas(self.model):
            if why := self._why_broken(replica):
                await self.runtime.stop(self.model, replica, why)

    def _why_broken(self, replica: ReplicaRecord) -> str | None:
        for gpu in replica.gpus:
            # In a drain nothing else can take the GPU, so there is time to start a successor first.
            if not (now := self.pool.availability(gpu)).pooled and not now.draining:
                return f"GPU {gpu} has left the pool"
        node, report = self.pool.gpus[replica.gpus[0]].status.node, self.fleet.report(replica.name)
        defect = self.runtime.defect(replica, report)
        if defect and not defect.of_node:
            return defect.why
        if defect and self._fits_elsewhere(node):
            self.placer.shun(node)
            return defect.why
        if not report and self.pool.availability(replica.gpus[0]).cut_off and self._fits_elsewhere(node):
            return f"node {node} is not ready, and the engine does not answer"
        return None

    async def _retire(self) -> None:
        records, facts = self.replicas.records(), self.replicas.facts()
        for replica in facts:
            if replica.evicted and replica.closed_gpu:
                # A lost GPU can keep containers from starting anywhere on its node.
                self.placer.shun(self.pool.gpus[replica.closed_gpu].status.node)
        movable = any(replica.closed_gpu for replica in facts) and self._fits_elsewhere()
        for name, why in to_retire(facts, desired_replicas(self.model), fits_elsewhere=movable).items():
            await self.runtime.stop(self.model, records[name], why)

    async def _fill(self) -> Problem | None:
        while start := to_start(self.replicas.facts(), desired_replicas(self.model)):
            old = start.upgrades
            if old and not self.runtime.may_upgrade(self.model, self.replicas.records()[old.name]):
                return UPGRADE_QUEUED
            if isinstance(size := await self.sizer.find(), Problem):
                return size
            if problem := await self._start(size, near=old.gpus if old else ()):
                return problem
        return None

    async def _start(self, size: ModelSize, near: Collection[str]) -> Problem | None:
        model = self.model
        async with self.placing:
            place = partial(self.placer.place, size, self.replicas.outdated(), near=near)
            # A replica that never gives way goes where there is room beside its predecessor, if it can.
            beside = place(beside=True) if model.spec.sharing.always_awake else None
            placement = beside if isinstance(beside, Placement) else place()
            if isinstance(placement, Problem):
                return placement
            if problem := await self.runtime.start(
                model, size, placement, displaces=isinstance(beside, Problem)
            ):
                return problem
        length, own = placement.footprint.max_model_len, size.cpu.max_model_len
        lowered = f", with maxModelLen lowered from {own} to {length} to fit" if length < own else ""
        message = f"a replica goes to GPU {' and '.join(placement.gpus)}{lowered}"
        await self.runtime.announce(model, "Placed", message, routine=True)
        return None

    def _fits_elsewhere(self, node: str | None = None) -> bool:
        size = None if self.obstacle or self.sizer.latest is None else self.sizer.latest.size
        choice = size and self.placer.place(size, self.replicas.outdated(), avoiding=node)
        return isinstance(choice, Placement)
