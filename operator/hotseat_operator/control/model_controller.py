"""Reconciles a ModelDeployment: roll out and guard its replicas, give them their adapters, and publish."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.adapters import AdapterSync
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.placer import Placer
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.control.reclaimer import Reclaimer
from hotseat_operator.control.replica_facts import Replicas
from hotseat_operator.control.rollout import Rollout
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.control.sizer import Sizer
from hotseat_operator.policy.lifecycle.adapters import AdapterPlan, without_unusable
from hotseat_operator.policy.lifecycle.inputs import without_stale_sizing
from hotseat_operator.policy.lifecycle.status import ReplicaFacts, summarize

# A model that is stuck may be waiting for something that no trigger sees, such as a quota or a claim.
_STUCK_SECONDS = 10.0
_SETTLED_SECONDS = 300.0


@dataclass(frozen=True)
class _Outcome:
    """What a reconcile has found, apart from the facts of the model's replicas."""

    # Why a replica could not be started, why clients cannot reach the model, and why it is not protected.
    unplaced: Problem | None
    unexposed: Problem | None
    unguarded: Problem | None
    sizing: SizingStatus | None
    revision: str | None
    task: str | None
    # A change of any adapter brings a reconcile, so a swap need not work these out again.
    adapters: AdapterPlan
    unusable_claims: Mapping[str, Problem]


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
    ) -> None:
        self._runtime = runtime
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._mover = mover
        self._reclaimer = reclaimer
        self._placing = asyncio.Lock()
        # For each model, the nodes that could not take its replica, and until when they are passed over.
        self._shunned: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._outcomes: dict[str, _Outcome] = {}

    def unplaced(self, key: str) -> Problem | None:
        """Returns why the model's last reconcile could not start a replica."""
        return self._outcomes[key].unplaced if key in self._outcomes else None

    async def reconcile(self, key: str) -> float | None:
        """Returns the seconds until the model is due again, if nothing changes before."""
        runtime, fleet, pool = self._runtime, self._fleet, self._pool
        self._reclaimer.review()
        if (model := self._admission.models.get(key)) is None:
            self._shunned.pop(key, None)
            self._outcomes.pop(key, None)
            return None
        prepared = await runtime.prepare(model)
        unusable = prepared.unusable_claims
        runnable = without_stale_sizing(without_unusable(model, unusable))

        replicas = Replicas(runnable, runtime, fleet, pool, self._mover, self._reclaimer)
        placer = Placer(runnable, pool, self._mover, self._reclaimer, prepared.restrict, self._shunned[key])
        sizer = Sizer(runnable, runtime, placer)
        rollout = Rollout(
            runnable,
            runtime,
            fleet,
            pool,
            replicas,
            sizer,
            placer,
            self._reclaimer,
            self._placing,
            prepared.obstacle,
        )
        unplaced = await rollout.advance()

        adapters = AdapterSync(model, runtime, fleet, pool, unusable)
        await adapters.enlarge_replicas(sizer.latest)
        facts = replicas.facts()
        plan = adapters.send(facts)
        unguarded = await runtime.guard(model, facts)

        outcome = _Outcome(
            unplaced, prepared.unexposed, unguarded, sizer.latest, sizer.revision, sizer.task, plan, unusable
        )
        self._outcomes[key] = outcome
        await self._publish(model, facts, outcome)

        stuck = unplaced or prepared.unexposed or unguarded or any(replica.trouble for replica in facts)
        return _STUCK_SECONDS if stuck or unusable else _SETTLED_SECONDS

    async def refresh(self, key: str) -> None:
        """Publishes the replicas' present states, and decides nothing. A swap can afford that much."""
        if (model := self._admission.models.get(key)) and (outcome := self._outcomes.get(key)):
            runnable = without_unusable(model, outcome.unusable_claims)
            replicas = Replicas(
                runnable, self._runtime, self._fleet, self._pool, self._mover, self._reclaimer
            )
            await self._publish(model, replicas.facts(), outcome)

    async def _publish(self, model: ModelDeployment, facts: list[ReplicaFacts], outcome: _Outcome) -> None:
        lessened = outcome.unguarded or self._admission.cuts.get(model.key)
        status = summarize(
            model,
            facts,
            unplaced=outcome.unplaced,
            unexposed=outcome.unexposed,
            lessened=lessened,
            task=outcome.task,
            adapters=outcome.adapters.statuses,
            unready_adapters=outcome.adapters.unready,
        )
        sizing = {"sizing": outcome.sizing, "resolved_revision": outcome.revision}
        await self._runtime.publish(model, status.model_copy(update=sizing), exposed=not outcome.unexposed)
