"""Brings a model's replicas in line with its spec: it retires some, and starts others."""

from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import STUCK, ModelDeployment
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.control.replicas.fallback import Fallback
from hotseat_operator.control.replicas.replica_facts import Replicas
from hotseat_operator.control.replicas.starter import RECLAIMED, Starter
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.lifecycle.progress import is_observed
from hotseat_operator.policy.lifecycle.rollout import to_retire, to_start
from hotseat_operator.policy.lifecycle.status import UNDER_WAY, UPGRADE_QUEUED, desired_replicas
from hotseat_operator.policy.placement.host_pool import Shortage


@dataclass(frozen=True)
class Rollout:
    """One model's rollout, for one reconcile. It carries out what `policy/lifecycle/rollout.py` decides.

    Read `starter.py` and `fallback.py` next.
    """

    model: ModelDeployment
    runtime: Runtime
    fleet: Fleet
    pool: GpuPool
    replicas: Replicas
    reclaimer: Reclaimer
    # It starts the present revision's replicas.
    starter: Starter
    fallback: Fallback | None

    async def advance(self) -> Problem | None:
        """Returns why a replica of the present revision could not be started."""
        await self._stop_broken()
        await self._retire()
        for replica in self.runtime.replicas(self.model):
            if isinstance(replica.trouble, Shortage) and not (starter := self._starter_of(replica)).obstacle:
                await starter.relieve(replica, replica.trouble)
        # What is known to work has the first claim on the room that a lost replica has left.
        if self.fallback:
            await self.fallback.restore(stuck=self._is_stuck())
        obstacle = self.starter.obstacle or self._setback()
        self.starter.keep_pool_if(obstacle)
        problem = obstacle or await self._fill()
        if self.fallback and problem and problem.reason not in UNDER_WAY:
            await self.fallback.restore(stuck=True)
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
        defect, starter = self.runtime.defect(replica, report), self._starter_of(replica)
        if defect and defect.of_pool:
            self.reclaimer.do_without(replica, "a replica that ran out of memory")
            # One that has started again is only outdated, and serves until its successor is ready.
            defect = None if replica.up else defect
        if defect and not defect.of_node:
            return defect.why
        if defect and starter.fits_elsewhere(node):
            starter.placer.exclude(node)
            return defect.why
        if not report and self.pool.availability(replica.gpus[0]).cut_off and starter.fits_elsewhere(node):
            return f"node {node} is not ready, and the engine does not answer"
        return None

    async def _retire(self) -> None:
        records, facts = self.replicas.records(), self.replicas.facts()
        for replica in facts:
            if replica.evicted and replica.closed_gpu:
                # A lost GPU can keep containers from starting anywhere on its node.
                self.starter.placer.exclude(self.pool.gpus[replica.closed_gpu].status.node)
        starters = [self.starter, *([self.fallback.starter] if self.fallback else [])]
        movable = any(each.closed_gpu for each in facts) and any(each.fits_elsewhere() for each in starters)
        reclaim = self.reclaimer.of(self.model)
        for name, why in to_retire(facts, desired_replicas(self.model), fits_elsewhere=movable).items():
            reclaimed = reclaim and reclaim.replica == records[name].name
            await self.runtime.stop(self.model, records[name], RECLAIMED if reclaimed else why)

    async def _fill(self) -> Problem | None:
        while start := to_start(self.replicas.facts(), desired_replicas(self.model)):
            old = start.upgrades
            if old and not self.runtime.may_upgrade(self.model, self.replicas.records()[old.name]):
                return UPGRADE_QUEUED
            if problem := await self.starter.add(near=old.gpus if old else ()):
                return problem
        return None

    def _starter_of(self, replica: ReplicaRecord) -> Starter:
        if self.fallback and self.replicas.facts_of(replica).fallback:
            return self.fallback.starter
        return self.starter

    def _is_stuck(self) -> bool:
        was_stuck = self.model.status.rollout == STUCK and is_observed(self.model, self.runtime.release)
        return was_stuck or any(replica.current and replica.failed for replica in self.replicas.facts())

    def _setback(self) -> Problem | None:
        setback = self.fallback and self.fallback.working.setback
        return Problem(setback.reason, setback.message) if setback else None
