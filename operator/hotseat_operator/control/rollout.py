"""Brings a model's replicas in line with its spec: it retires some, and starts others."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.placer import Placer
from hotseat_operator.control.reclaimer import Reclaim, Reclaimer
from hotseat_operator.control.replica_facts import Replicas
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.control.sizer import Sizer
from hotseat_operator.policy.lifecycle.rollout import to_retire, to_start
from hotseat_operator.policy.lifecycle.status import MAKING_ROOM, UNDER_WAY, UPGRADE_QUEUED, desired_replicas
from hotseat_operator.policy.placement.choice import Placement
from hotseat_operator.policy.placement.host_pool import REQUEST_UNIT, Budget, Ceiling, Shortage, Verdict
from hotseat_shared.sizes import format_size

# It does not say which, since that may belong to another tenant.
_RECLAIMED = "another replica needs the host memory of its pool for KV"
_NO_MEMORY_FOR_IMAGES = (
    "there is no host memory for its vision tower and its images. For images, give it more on its node, in "
    "its quota or in podTemplate, and replace the replica"
)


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
    reclaimer: Reclaimer
    # All models' replicas are placed one at a time, so that each placement sees those before it.
    placing: asyncio.Lock
    # Why none of the model's replicas can be started.
    obstacle: Problem | None

    async def advance(self) -> Problem | None:
        """Returns why a replica that is missing could not be started."""
        self._keep_pool_if(self.obstacle)
        await self._stop_broken()
        await self._retire()
        if self.obstacle:
            return self.obstacle
        text_only = False
        for replica in self.runtime.replicas(self.model):
            if isinstance(replica.trouble, Shortage):
                text_only |= await self._relieve(replica, replica.trouble)
        problem = await self._fill_or_make_room(text_only=text_only)
        if isinstance(problem, Shortage) and not text_only and self._tower_is_optional():
            return await self._fill_or_make_room(text_only=True)
        return problem

    def _tower_is_optional(self) -> bool:
        size = self.sizer.latest.size if self.sizer.latest else None
        return bool(size and size.text_only)

    async def _fill_or_make_room(self, *, text_only: bool) -> Problem | None:
        problem = await self._fill(text_only=text_only)
        if isinstance(problem, Shortage):
            return await self._make_room(problem)
        self._keep_pool_if(problem)
        return problem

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
        if defect and defect.of_pool:
            self.reclaimer.do_without(replica, "a replica that ran out of memory")
            # One that has started again is only outdated, and serves until its successor is ready.
            defect = None if replica.up else defect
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
        reclaim = self.reclaimer.of(self.model)
        for name, why in to_retire(facts, desired_replicas(self.model), fits_elsewhere=movable).items():
            reclaimed = reclaim and reclaim.replica == records[name].name
            await self.runtime.stop(self.model, records[name], _RECLAIMED if reclaimed else why)

    async def _fill(self, *, text_only: bool) -> Problem | None:
        while start := to_start(self.replicas.facts(), desired_replicas(self.model)):
            old = start.upgrades
            if old and not self.runtime.may_upgrade(self.model, self.replicas.records()[old.name]):
                return UPGRADE_QUEUED
            if isinstance(size := await self.sizer.find(), Problem):
                return size
            async with self.placing:
                placement = await self._start(size, near=old.gpus if old else (), text_only=text_only)
            if isinstance(placement, Problem):
                return placement
            await self._announce(size, placement)
        return None

    async def _start(self, size: ModelSize, near: Collection[str], *, text_only: bool) -> Placement | Problem:
        """With `text_only`, host memory is short, and the replica goes without its vision tower."""
        model, outdated, reclaim = self.model, self.replicas.outdated(), self.reclaimer.of(self.model)
        if self.reclaimer.holds_back(model):
            return MAKING_ROOM
        size = (text_only and size.text_only) or size
        place = partial(
            self.placer.place, size, outdated, near=reclaim.gpus if reclaim else near, insist=bool(reclaim)
        )
        # A replica that never gives way goes where there is room beside its predecessor, if it can.
        beside = place(beside=True) if model.spec.sharing.always_awake else None
        if isinstance(placement := place(), Problem):
            return placement
        displaces = beside is not None
        if isinstance(beside, Placement) and (placement.text_only or not beside.text_only):
            placement, displaces = beside, False
        if text_only:
            placement = replace(placement, text_only=_NO_MEMORY_FOR_IMAGES)
        elif size.text_only and await self._outgrows_its_limits(placement, outdated):
            return await self._start(size, near, text_only=True)
        if placement.default_pool(model.spec):
            ceilings = self.reclaimer.ceilings(model)
            for ceiling in ceilings or await self.runtime.pool_ceilings(model, placement, outdated):
                placement = placement.under(ceiling, model.spec)
        start = partial(self.runtime.start, model, size, displaces=displaces)
        problem = await start(placement)
        if isinstance(problem, Shortage) and placement.default_pool(model.spec):
            placement = placement.under(Ceiling(0, f"a refusal ({problem.message})"), model.spec)
            problem = await start(placement)
        return problem or placement

    async def _outgrows_its_limits(self, placement: Placement, outdated: Collection[str]) -> bool:
        """Whether images need more host memory than was set aside for the model when it served only text."""
        if not (placement.image_memory and self.model.status.text_length):
            return False
        ceilings = await self.runtime.pool_ceilings(self.model, placement, outdated)
        return any(ceiling.spare < 0 for ceiling in ceilings)

    async def _announce(self, size: ModelSize, placement: Placement) -> None:
        model = self.model
        length, own = placement.footprint.max_model_len, size.cpu.max_model_len
        lowered = f", with maxModelLen lowered from {own} to {length} to fit" if length < own else ""
        message = f"a replica goes to GPU {' and '.join(placement.gpus)}{lowered}"
        await self.runtime.announce(model, "Placed", message, routine=True)
        if placement.pool_lowered_by:
            kind, pool = self.pool.gpus[placement.gpu].status.device_kind, placement.default_pool(model.spec)
            default = model.spec.gpu.count * size.on(kind).host_kv
            message = (
                f"the pool for KV of model {model.metadata.name} is lowered from {format_size(default)} to "
                f"{format_size(pool)}, because of {placement.pool_lowered_by}"
            )
            await self.runtime.announce(model, "PoolLowered", message, routine=False)

    async def _make_room(self, shortage: Shortage) -> Problem | None:
        """Deals with a replica that could not be started for lack of host memory, even without a pool."""
        if reclaim := self.reclaimer.of(self.model):
            await self._make_way(reclaim, shortage)
            return MAKING_ROOM
        return shortage if await self._claim(shortage) is Verdict.REFUSE else MAKING_ROOM

    async def _relieve(self, replica: ReplicaRecord, shortage: Shortage) -> bool:
        """Deals with a replica that its node refuses, since workloads that are not ours have the memory.

        Returns True if it has been stopped so that its successor can go without the vision tower.
        """
        model, reclaimer = self.model, self.reclaimer
        node, reclaim = self.pool.gpus[replica.gpus[0]].status.node, reclaimer.of(model)
        if replica.bounds.reclaimable:
            if reclaimer.observe(shortage):
                reclaimer.do_without(replica, f"the memory that other workloads leave on node {node}")
                await self.runtime.stop(model, replica, f"node {node} lacks the memory for its pool for KV")
        elif reclaim and replica.name not in reclaim.earlier:
            await self._make_way(reclaim, shortage)
        elif not self._fits_elsewhere(node):
            verdict = await self._claim(shortage)
            if verdict in (Verdict.BEGIN, Verdict.JOIN):
                # If it stayed, the scheduler could give it the memory that the successor needs.
                await self.runtime.stop(model, replica, f"it waits until node {node} has the memory for it")
            can_shed = replica.bounds.images and self._tower_is_optional()
            if verdict is Verdict.REFUSE and can_shed and reclaimer.observe(shortage):
                await self.runtime.stop(model, replica, f"node {node} lacks the memory for its images")
                return True
        return False

    async def _claim(self, shortage: Shortage) -> Verdict:
        """Asks for pools in each budget in turn, until one does not refuse."""
        model, reclaimer = self.model, self.reclaimer
        # A replica of an earlier spec is not given up for a spec that may not even have a size.
        outdated = self.replicas.outdated() if self.sizer.latest and self.sizer.latest.size else set()
        for budget in reclaimer.mendable(model, shortage, outdated):
            measured = await self._measure(shortage, budget)
            missing = shortage.missing[budget] if measured is None else measured
            verdict = reclaimer.claim(model, budget, missing, outdated, believed=reclaimer.observe(shortage))
            if verdict is not Verdict.REFUSE:
                return verdict
        return Verdict.REFUSE

    async def _make_way(self, reclaim: Reclaim, shortage: Shortage) -> None:
        """Deals with a successor that has no room. Its replica leaves first only if that is sure to help."""
        if any(not isinstance(each.trouble, Shortage) for each in self.reclaimer.successors(reclaim)):
            return
        old = next((each for each in self.runtime.replicas(self.model) if each.name == reclaim.replica), None)
        budget = next((each for each in shortage.missing if old and self.reclaimer.counts(old, each)), None)
        missing = await self._measure(shortage, budget) if budget else None
        if old and missing and missing <= old.bounds.host_memory + REQUEST_UNIT:
            await self.runtime.stop(self.model, old, _RECLAIMED)
        # Once the replica has left, the scheduler's word is no reason to give up: it has yet to try again.
        elif (old or any(shortage.missing.values())) and self.reclaimer.observe(shortage):
            self.reclaimer.give_up(reclaim)

    async def _measure(self, shortage: Shortage, budget: Budget) -> int | None:
        """Returns all that is missing in a budget, or None if it is a node whose workloads cannot be seen."""
        least = shortage.missing[budget]
        if budget.kind == "namespace":
            return least
        lacking = await self.runtime.lacking_on(budget.name, self.model, shortage.requested)
        return None if lacking is None else max(lacking, least)

    def _keep_pool_if(self, problem: Problem | None) -> None:
        """Gives up the model's reclaim, if a lasting problem keeps the successor from starting."""
        if problem and problem.reason not in UNDER_WAY and (reclaim := self.reclaimer.of(self.model)):
            self.reclaimer.give_up(reclaim)

    def _fits_elsewhere(self, node: str | None = None) -> bool:
        size = None if self.obstacle or self.sizer.latest is None else self.sizer.latest.size
        if size is None:
            return False
        return self.placer.is_in_reach(self.placer.place(size, self.replicas.outdated(), avoiding=node))
