"""Moves one replica at a time off a GPU that keeps missing maxWait."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.control.runtime import Runtime
from hotseat_operator.policy.placement import rebalance
from hotseat_operator.policy.placement.choice import Placement, place
from hotseat_operator.policy.placement.gpu_load import GpuLoad
from hotseat_operator.policy.placement.rebalance import CALM_SECONDS, Move

# A move whose new replica is not ready by then is given up, and its model then stays put for this long.
_LONGEST_MOVE_SECONDS, _BARRED_SECONDS = 1800.0, 6 * 3600.0


class Mover:
    """Owns the move that is under way.

    The model controller carries it out: it counts the moving replica as outdated, and replaces it. To forget
    a move is safe, since the replica that is not yet ready then leaves.
    """

    def __init__(self) -> None:
        self.move: Move | None = None
        self._since = -math.inf
        self._barred: dict[str, float] = {}

    def review(
        self, loads: list[GpuLoad], models: Mapping[str, tuple[ModelDeployment, ModelSize]], now: float
    ) -> Move | None:
        """Begins, ends or gives up a move of one of `models`. Returns the one that is under way then."""
        move, residents = self.move, {load.name: load.residents for load in loads}
        if move is None:
            free = {key: each for key, each in models.items() if self._barred.get(key, now) <= now}
            if move := rebalance.rebalance(loads, free, now - self._since):
                self.move, self._since = move, now
            return self.move
        begun = any(each.model == move.model for each in residents.get(move.to.gpu, ()))
        if move.replica not in (each.name for each in residents.get(move.source, ())):
            self.move, self._since = None, now
        elif now > self._since + (_LONGEST_MOVE_SECONDS if begun else CALM_SECONDS):
            self.move, self._since = None, now
            self._barred = {key: until for key, until in self._barred.items() if until > now}
            self._barred[move.model] = now + _BARRED_SECONDS
        return self.move

    def moves(self, replica: str) -> bool:
        return self.move is not None and self.move.replica == replica

    def place(
        self, model: ModelDeployment, size: ModelSize, loads: list[GpuLoad], *, moving: bool
    ) -> Placement | Problem:
        """Places a replica. The successor of one that is `moving` goes where that was planned, or nowhere."""
        planned = self.move.to.gpu if moving and self.move else None
        return place(model, size, [load for load in loads if planned in (None, load.name)])


@dataclass(frozen=True)
class Rebalancer:
    """Has the `Mover` review the pool at intervals, and queues the models whose move has begun or ended."""

    mover: Mover
    runtime: Runtime
    pool: GpuPool
    admission: Admission
    model_queue: WorkQueue

    async def run(self) -> None:
        while True:
            await asyncio.sleep(rebalance.REVIEW_SECONDS)
            await self.review()

    async def review(self) -> None:
        settled = {
            key: (model, size)
            for key, model in self.admission.models.items()
            if rebalance.is_settled(model) and model.status.sizing and (size := model.status.sizing.size)
        }
        before = self.mover.move
        if (move := self.mover.review(self.pool.loads(), settled, time.monotonic())) == before:
            return
        for changed in filter(None, (before, move)):
            self.model_queue.add(changed.model)
        if move:
            await self.runtime.announce(self.admission.models[move.model], "Moving", move.why, routine=False)
