"""Starts replicas of one revision, and finds them the host memory that they need."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.reclaimer import Reclaim, Reclaimer
from hotseat_operator.control.replicas.placer import Placer
from hotseat_operator.control.replicas.sizer import Sizer
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.lifecycle.status import MAKING_ROOM, UNDER_WAY, lowered_min_memory
from hotseat_operator.policy.placement.choice import Placement
from hotseat_operator.policy.placement.host_pool import REQUEST_UNIT, Budget, Ceiling, Shortage, Verdict
from hotseat_shared.sizes import format_size

# It does not say which, since that may belong to another tenant.
RECLAIMED = "another replica needs the host memory of its pool for KV"


@dataclass(frozen=True)
class Starter:
    """One revision's starts, for one reconcile. `model` has its spec, and `runtime` its release."""

    model: ModelDeployment
    runtime: Runtime
    pool: GpuPool
    sizer: Sizer
    placer: Placer
    reclaimer: Reclaimer
    # All models' replicas are placed one at a time, so that each placement sees those before it.
    placing: asyncio.Lock
    # Returns the names of the replicas whose place a new one takes.
    outdated: Callable[[], set[str]]
    # Why none of its replicas can be started.
    obstacle: Problem | None

    async def add(self, near: Collection[str] = ()) -> Problem | None:
        """Starts one replica, on the GPUs `near` if it can, or says why it cannot."""
        size = await self.sizer.find()
        problem = await self._start_or_make_room(size, near)
        if isinstance(problem, Shortage) and self.placer.shed_tower(self.sizer.size):
            return await self._start_or_make_room(size, near)
        return problem

    def fits_elsewhere(self, node: str | None = None) -> bool:
        if self.obstacle or (size := self.sizer.size) is None:
            return False
        return self.placer.is_in_reach(self.placer.place(size, self.outdated(), avoiding=node))

    async def relieve(self, replica: ReplicaRecord, shortage: Shortage) -> None:
        """Deals with a replica that its node refuses, since workloads that are not ours have the memory."""
        model, reclaimer = self.model, self.reclaimer
        node, reclaim = self.pool.gpus[replica.gpus[0]].status.node, reclaimer.of(model)
        if replica.bounds.reclaimable:
            if reclaimer.observe(shortage):
                reclaimer.do_without(replica, f"the memory that other workloads leave on node {node}")
                await self.runtime.stop(model, replica, f"node {node} lacks the memory for its pool for KV")
        elif reclaim and replica.name not in reclaim.earlier:
            await self._make_way(reclaim, shortage)
        elif not self.fits_elsewhere(node):
            verdict = await self._claim(shortage)
            if verdict in (Verdict.BEGIN, Verdict.JOIN):
                # If it stayed, the scheduler could give it the memory that the successor needs.
                await self.runtime.stop(model, replica, f"it waits until node {node} has the memory for it")
            is_last_resort = (
                verdict is Verdict.REFUSE and replica.bounds.images and reclaimer.observe(shortage)
            )
            if is_last_resort and self.placer.shed_tower(self.sizer.size):
                await self.runtime.stop(model, replica, f"node {node} lacks the memory for its images")

    def keep_pool_if(self, problem: Problem | None) -> None:
        """Gives up the model's reclaim, if a lasting problem keeps the successor from starting."""
        if problem and problem.reason not in UNDER_WAY and (reclaim := self.reclaimer.of(self.model)):
            self.reclaimer.give_up(reclaim)

    async def _start_or_make_room(self, size: ModelSize | Problem, near: Collection[str]) -> Problem | None:
        problem = size if isinstance(size, Problem) else await self._start(size, near)
        if isinstance(problem, Shortage):
            return await self._make_room(problem)
        self.keep_pool_if(problem)
        return problem

    async def _start(self, size: ModelSize, near: Collection[str]) -> Problem | None:
        model = self.model
        async with self.placing:
            if self.reclaimer.holds_back(model):
                return MAKING_ROOM
            placement, displaces = self._place(size, near)
            if size.text_only and await self._outgrows_its_limits(placement) and self.placer.shed_tower(size):
                placement, displaces = self._place(size, near)
            if isinstance(placement, Problem):
                return placement
            if placement.default_pool(model.spec):
                ceilings = self.reclaimer.ceilings(model)
                for ceiling in ceilings or await self.runtime.pool_ceilings(
                    model, placement, self.outdated()
                ):
                    placement = placement.under(ceiling, model.spec)
            start = partial(self.runtime.start, model, self.placer.as_placed(size), displaces=displaces)
            problem = await start(placement)
            if isinstance(problem, Shortage) and placement.default_pool(model.spec):
                placement = placement.under(Ceiling(0, f"a refusal ({problem.message})"), model.spec)
                problem = await start(placement)
        if problem is None:
            await self._announce(size, placement)
        return problem

    def _place(self, size: ModelSize, near: Collection[str]) -> tuple[Placement | Problem, bool]:
        """Also returns whether the replica displaces its predecessor."""
        reclaim = self.reclaimer.of(self.model)
        place = partial(
            self.placer.place,
            size,
            self.outdated(),
            near=reclaim.gpus if reclaim else near,
            insist=bool(reclaim),
        )
        if isinstance(placement := place(), Problem) or not self.model.spec.sharing.always_awake:
            return placement, False
        # A replica that never gives way goes where there is room beside its predecessor, if it can.
        beside = place(beside=True)
        if isinstance(beside, Placement) and (placement.text_only or not beside.text_only):
            return beside, False
        return placement, True

    async def _outgrows_its_limits(self, placement: Placement | Problem) -> bool:
        """Whether images need more host memory than was set aside for the model when it served only text."""
        if isinstance(placement, Problem) or not (placement.image_memory and self.model.status.text_length):
            return False
        ceilings = await self.runtime.pool_ceilings(self.model, placement, self.outdated())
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
        if lowered_minimum := lowered_min_memory(model, placement.footprint):
            await self.runtime.announce(model, "MinMemoryLowered", lowered_minimum, routine=False)

    async def _make_room(self, shortage: Shortage) -> Problem | None:
        """Deals with a replica that could not be started for lack of host memory, even without a pool."""
        if reclaim := self.reclaimer.of(self.model):
            await self._make_way(reclaim, shortage)
            return MAKING_ROOM
        return shortage if await self._claim(shortage) is Verdict.REFUSE else MAKING_ROOM

    async def _claim(self, shortage: Shortage) -> Verdict:
        """Asks for pools in each budget in turn, until one does not refuse."""
        model, reclaimer = self.model, self.reclaimer
        # A replica of an earlier spec is not given up for a spec that may not even have a size.
        outdated = self.outdated() if self.sizer.size else set()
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
            await self.runtime.stop(self.model, old, RECLAIMED)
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
