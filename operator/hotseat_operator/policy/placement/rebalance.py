"""Which replica moves, and where to, when one GPU keeps missing maxWait while another has room."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.placement.choice import Placement, options, place, siblings
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.usage import MANY_MISSES

# How often to ask for a move.
REVIEW_SECONDS = 10.0
# One replica moves at a time, and this long passes before the next.
CALM_SECONDS = 60.0
# A replica stays where it is for at least this long.
STAY_SECONDS = 600.0
# A move whose new replica is not ready by then is given up, and its model then stays put for this long.
_LONGEST_MOVE_SECONDS, _BARRED_SECONDS = 1800.0, 6 * 3600.0
# A move must leave both GPUs less crowded than its source was, by this share of a GPU.
_WORTH = 0.03


@dataclass(frozen=True)
class Move:
    """The new replica is started first, and the old one retires once that is ready."""

    model: str
    replica: str
    source: str
    to: Placement

    @property
    def why(self) -> str:
        return f"GPU {self.source} keeps missing maxWait, so {self.replica} moves to {self.to.gpu}"


class Mover:
    """Remembers the move under way. Forgetting it is safe: the replica that is not yet ready then leaves."""

    def __init__(self) -> None:
        self.move: Move | None = None
        self._since = -math.inf
        self._barred: dict[str, float] = {}

    def review(
        self, loads: list[GpuLoad], models: Mapping[str, tuple[ModelDeployment, ModelSize]], now: float
    ) -> Move | None:
        move, residents = self.move, {load.name: load.residents for load in loads}
        if move is None:
            free = {key: each for key, each in models.items() if self._barred.get(key, now) <= now}
            if move := rebalance(loads, free, now - self._since):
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
        """The successor of a replica that is `moving` goes where that was planned, or nowhere."""
        planned = self.move.to.gpu if moving and self.move else None
        return place(model, size, [load for load in loads if planned in (None, load.name)])


def is_settled(model: ModelDeployment) -> bool:
    progressing = find(model.status.conditions, "Progressing")
    return progressing is not None and progressing.reason == "Complete"


def rebalance(
    loads: list[GpuLoad], models: Mapping[str, tuple[ModelDeployment, ModelSize]], since_last_move: float
) -> Move | None:
    """Only `models` move. `since_last_move` counts from a move's end, and is 0 while one is under way."""
    if since_last_move < CALM_SECONDS:
        return None
    for source in sorted(filter(_keeps_missing, loads), key=_misses, reverse=True):
        moves = [
            move
            for each in source.residents
            if each.model in models and each.usage.age >= STAY_SECONDS and not each.multi_gpu
            for move in _moves(each, *models[each.model], source, loads)
        ]
        if moves:
            return min(moves, key=lambda pair: pair[0])[1]
    return None


def _moves(
    mover: Resident,
    model: ModelDeployment,
    size: ModelSize,
    source: GpuLoad,
    loads: list[GpuLoad],
) -> list[tuple[float, Move]]:
    """Each move of this replica that is worth making, with the worse crowding of the two GPUs after it."""
    limit, relieved = source.crowding() - _WORTH, source.crowding(-source.burden(mover))
    roomy = [load for load in loads if load is not source and _has_room(load, mover)]
    after = {load.name: max(relieved, load.crowding(load.burden(mover))) for load in roomy}
    roomy = [load for load in roomy if after[load.name] <= limit]
    found = options(model, size, roomy)
    if isinstance(found, Problem):
        return []
    left = replace(source, residents=tuple(each for each in source.residents if each is not mover))
    rest = [left if load is source else load for load in loads]
    # Asked afresh, since a replica's floor does not say how long its requests may be.
    here = options(model, size, [replace(left, free_host_memory=None)])
    length = 0 if isinstance(here, Problem) else here[0][1].footprint.max_model_len
    return [
        (after[load.name], Move(mover.model, mover.name, source.name, option))
        for load, option in found
        # A move neither gathers a model's replicas nor shortens its requests.
        if siblings(mover.model, load, rest) <= siblings(mover.model, left, rest)
        and option.footprint.max_model_len >= length
    ]


def _has_room(load: GpuLoad, mover: Resident) -> bool:
    """Whether it could load there now. A load cannot be paused, so in a peak it adds to the misses."""
    held = sum(
        each.overhead
        + (1.0 if each.always_awake else each.usage.busy_now) * (load.turn_of(each) - each.overhead)
        for each in load.residents
    )
    return held + mover.floor <= load.capacity


def _misses(load: GpuLoad) -> int:
    return sum(each.usage.misses for each in load.residents)


def _keeps_missing(load: GpuLoad) -> bool:
    return _misses(load) >= MANY_MISSES or any(each.usage.keeps_missing for each in load.residents)
