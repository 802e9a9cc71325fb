"""Reconciles a ModelDeployment: roll out and guard its replicas, give them their adapters, and publish."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import (
    COMPLETE,
    ModelDeployment,
    SizingStatus,
    Status,
    WorkingRevision,
)
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.control.replicas.adapters import AdapterSync
from hotseat_operator.control.replicas.fallback import Fallback
from hotseat_operator.control.replicas.placer import Placer
from hotseat_operator.control.replicas.replica_facts import Replicas, Revision
from hotseat_operator.control.replicas.rollout import Rollout
from hotseat_operator.control.replicas.sizer import Sizer
from hotseat_operator.control.replicas.starter import Starter
from hotseat_operator.control.runtime import Preparation, Runtime
from hotseat_operator.control.scaling.scaler import Scaler, with_count
from hotseat_operator.policy.lifecycle.adapters import AdapterPlan, without_unusable
from hotseat_operator.policy.lifecycle.inputs import without_stale_sizing
from hotseat_operator.policy.lifecycle.revisions import Proven, proof, remember, revision_of, to_fall_back_on
from hotseat_operator.policy.lifecycle.status import Idle, ReplicaFacts, summarize

# A model that is stuck may be waiting for something that no trigger sees, such as a quota or a claim.
_STUCK_SECONDS = 10.0
_SETTLED_SECONDS = 300.0
# After a new replica of the last working revision has failed, no other is started for this long.
_FALLBACK_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class _Outcome:
    """What a reconcile has found, apart from the facts of the model's replicas."""

    # Why a replica could not be started, why clients cannot reach the model, and what else is amiss.
    unplaced: Problem | None
    unexposed: Problem | None
    lessened: Problem | None
    sizing: SizingStatus | None
    revision: str | None
    task: str | None
    # A change of any adapter brings a reconcile, so a swap need not work these out again.
    adapters: AdapterPlan
    unusable_claims: Mapping[str, Problem]
    working: WorkingRevision | None
    # That revision while it is not the present one, and why one of its replicas could not be started.
    earlier: Revision | None
    unrestored: Problem | None
    # What autoscaling has decided, and what the model would serve if that is zero.
    count: int | None
    idle: Idle | None


class ModelController:
    """Works out each model's next steps from what exists now, so a reconcile can be repeated at any time.

    Between reconciles it owns only hints that are safe to lose. Read `rollout.py` next.
    """

    def __init__(
        self,
        runtime: Runtime,
        fleet: Fleet,
        pool: GpuPool,
        admission: Admission,
        mover: Mover,
        reclaimer: Reclaimer,
        scaler: Scaler,
    ) -> None:
        self._runtime = runtime
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._mover = mover
        self._reclaimer = reclaimer
        self._scaler = scaler
        self._placing = asyncio.Lock()
        # For each model, the nodes that could not take its replica, and until when they are passed over.
        self._excluded: defaultdict[str, dict[str, float]] = defaultdict(dict)
        # For each model, until when its last working revision starts no replica.
        self._paused: dict[str, float] = {}
        self._outcomes: dict[str, _Outcome] = {}

    def unplaced(self, key: str) -> Problem | None:
        """Returns why the model's last reconcile could not start a replica."""
        return self._outcomes[key].unplaced if key in self._outcomes else None

    async def reconcile(self, key: str) -> float | None:
        """Returns the seconds until the model is due again, if nothing changes before."""
        runtime, fleet, pool = self._runtime, self._fleet, self._pool
        self._reclaimer.review()
        if (stored := self._admission.models.get(key)) is None:
            self._excluded.pop(key, None)
            self._paused.pop(key, None)
            self._outcomes.pop(key, None)
            return None
        prepared = await runtime.prepare(stored)
        model, prepared = await self._scaler.scale(stored, prepared, self._replicas(stored, None).facts)
        unusable = prepared.unusable_claims
        runnable = self._remember(without_stale_sizing(without_unusable(model, unusable)))

        replicas, fallback = await self._with_fallback(runnable)
        starter = self._starter(Revision(runnable, runtime), prepared, replicas.outdated)
        rollout = Rollout(runnable, runtime, fleet, pool, replicas, self._reclaimer, starter, fallback)
        unplaced, sizer = await rollout.advance(), starter.sizer
        idle = None
        if model.is_at_zero:
            idle, foreseen = await self._scaler.at_zero(starter, fallback.starter if fallback else None)
            unplaced = unplaced or foreseen

        earlier = replicas.fallback
        adapters = AdapterSync(model, runtime, fleet, pool, unusable, earlier.model.spec if earlier else None)
        await adapters.enlarge_replicas(sizer.latest)
        facts = replicas.facts()
        plan = adapters.send(facts)
        unguarded = await runtime.guard(model, facts)

        self._outcomes[key] = outcome = _Outcome(
            unplaced=unplaced,
            unexposed=prepared.unexposed,
            lessened=prepared.warning or unguarded,
            sizing=sizer.latest,
            revision=sizer.revision,
            task=sizer.task,
            adapters=plan,
            unusable_claims=unusable,
            working=fallback.working if fallback else runnable.status.working_revision,
            earlier=earlier,
            unrestored=fallback.problem if fallback else None,
            count=model.status.desired_replicas,
            idle=idle,
        )
        status = await self._publish(stored, facts, replicas.draining(), outcome)

        stuck = unplaced or prepared.unexposed or unguarded or any(replica.trouble for replica in facts)
        is_changing = fallback is not None and status.rollout != COMPLETE
        return _STUCK_SECONDS if stuck or unusable or is_changing else _SETTLED_SECONDS

    async def refresh(self, key: str) -> None:
        """Publishes the replicas' present states, and decides nothing. A swap can afford that much."""
        if (model := self._admission.models.get(key)) and (outcome := self._outcomes.get(key)):
            replicas = self._replicas(without_unusable(model, outcome.unusable_claims), outcome.earlier)
            await self._publish(model, replicas.facts(), replicas.draining(), outcome)

    def _replicas(self, model: ModelDeployment, fallback: Revision | None) -> Replicas:
        return Replicas(model, self._runtime, self._fleet, self._pool, self._mover, self._reclaimer, fallback)

    def _remember(self, model: ModelDeployment) -> ModelDeployment:
        replicas, proven = self._replicas(model, None), None
        if witness := proof(model, facts := replicas.facts()):
            record = replicas.records()[witness.name]
            proven = Proven(record.release, self._runtime.settings_of(record))
        return remember(model, self._runtime.release, facts, proven)

    async def _with_fallback(self, model: ModelDeployment) -> tuple[Replicas, Fallback | None]:
        """Returns the model's replicas, and its last working revision unless that is the present one."""
        working, release = model.status.working_revision, self._runtime.release
        if working is None or (worked := to_fall_back_on(model, release)) is None:
            return self._replicas(model, None), None
        runtime = self._runtime.with_settings(working.release, working.settings)
        prepared = await runtime.prepare(worked)
        revision = Revision(without_unusable(worked, prepared.unusable_claims), runtime)
        replicas, now = self._replicas(model, revision), time.monotonic()
        if any(
            replica.fallback and replica.failed and not replica.has_served for replica in replicas.facts()
        ):
            self._paused[model.key] = now + _FALLBACK_PAUSE_SECONDS
        outdated = partial(replicas.names, lambda replica: not (replica.current or replica.fallback))
        starter, paused = self._starter(revision, prepared, outdated), self._paused.get(model.key, now) > now
        return replicas, Fallback(working, starter, replicas, revision_of(model, release), paused)

    def _starter(
        self, revision: Revision, prepared: Preparation, outdated: Callable[[], set[str]]
    ) -> Starter:
        model, runtime, pool, reclaimer = revision.model, revision.runtime, self._pool, self._reclaimer
        placer = Placer(model, pool, self._mover, reclaimer, prepared.restrict, self._excluded[model.key])
        sizer = Sizer(model, runtime, placer)
        return Starter(
            model, runtime, pool, sizer, placer, reclaimer, self._placing, outdated, prepared.obstacle
        )

    async def _publish(
        self,
        model: ModelDeployment,
        facts: list[ReplicaFacts],
        draining: list[ReplicaFacts],
        outcome: _Outcome,
    ) -> Status:
        status = summarize(
            with_count(model, outcome.count),
            facts,
            unplaced=outcome.unplaced,
            unexposed=outcome.unexposed,
            lessened=outcome.lessened or self._admission.cuts.get(model.key),
            task=outcome.task,
            adapters=outcome.adapters.statuses,
            unready_adapters=outcome.adapters.unready,
            release=self._runtime.release,
            changing=outcome.earlier is not None,
            unrestored=outcome.unrestored,
            draining=draining,
            idle=outcome.idle,
        )
        kept = {
            "sizing": outcome.sizing,
            "resolved_revision": outcome.revision,
            "working_revision": outcome.working,
            "desired_replicas": outcome.count,
        }
        await self._runtime.publish(model, status.model_copy(update=kept), exposed=not outcome.unexposed)
        return status
