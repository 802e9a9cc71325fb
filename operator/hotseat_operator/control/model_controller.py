"""Reconciles a ModelDeployment: prepare it, roll its replicas out, guard them, and publish one status."""

import asyncio
from collections import defaultdict

from hotseat_engine.contract import Problem
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.placer import Placer
from hotseat_operator.control.rebalancer import Mover
from hotseat_operator.control.replica_facts import Replicas
from hotseat_operator.control.rollout import Rollout
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.control.sizer import Sizer
from hotseat_operator.policy.lifecycle.status import summarize

# A model that is stuck may be waiting for something that no trigger sees, such as a quota or a claim.
_STUCK_SECONDS = 10.0
_SETTLED_SECONDS = 300.0


class ModelController:
    """Works out each model's next steps from what exists now, so a reconcile can be repeated at any time.

    Between reconciles it owns only hints that are safe to lose. Read `rollout.py` next.
    """

    def __init__(
        self, runtime: Runtime, fleet: Fleet, pool: GpuPool, admission: Admission, mover: Mover
    ) -> None:
        self._runtime = runtime
        self._fleet = fleet
        self._pool = pool
        self._admission = admission
        self._mover = mover
        self._placing = asyncio.Lock()
        # For each model, the nodes that could not take its replica, and until when they are passed over.
        self._shunned: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._unplaced: dict[str, Problem | None] = {}

    def unplaced(self, key: str) -> Problem | None:
        """Returns why the model's last reconcile could not start a replica."""
        return self._unplaced.get(key)

    async def reconcile(self, key: str) -> float | None:
        """Returns the seconds until the model is due again, if nothing changes before."""
        runtime, fleet, pool = self._runtime, self._fleet, self._pool
        if (model := self._admission.models.get(key)) is None:
            self._shunned.pop(key, None)
            self._unplaced.pop(key, None)
            return None
        prepared = await runtime.prepare(model)

        replicas = Replicas(model, runtime, fleet, pool, self._mover)
        placer = Placer(model, pool, self._mover, prepared.restrict, self._shunned[key])
        sizer = Sizer(model, runtime, placer)
        rollout = Rollout(
            model, runtime, fleet, pool, replicas, sizer, placer, self._placing, prepared.obstacle
        )
        unplaced = self._unplaced[key] = await rollout.advance()

        facts = replicas.facts()
        unguarded = await runtime.guard(model, facts)

        lessened = unguarded or self._admission.cuts.get(key)
        status = summarize(model, facts, unplaced=unplaced, unexposed=prepared.unexposed, lessened=lessened)
        sizing = {"sizing": sizer.latest, "resolved_revision": sizer.revision}
        await runtime.publish(model, status.model_copy(update=sizing), exposed=not prepared.unexposed)

        stuck = unplaced or prepared.unexposed or unguarded or any(replica.trouble for replica in facts)
        return _STUCK_SECONDS if stuck else _SETTLED_SECONDS
