"""Which replica moves, and where to, when one GPU keeps missing maxWait while another has room."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hotseat_engine.contract import ModelSize, Problem
from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.placement.choice import Placement, options, siblings
from hotseat_operator.policy.placement.gpu_load import GpuLoad, Resident
from hotseat_operator.policy.usage import MANY_MISSES

# How often to ask for a move.
REVIEW_SECONDS = 10.0
# One replica moves at a time, and this long passes before the next.
CALM_SECONDS = 60.0
# A replica stays where it is for at least this long.
STAY_SECONDS = 600.0
# A move must leave both GPUs less crowded than its source was, by this share of a GPU.
_WORTH = 0.03


@dataclass(frozen=True)
class Move:
    """A replica's move. Its successor is started first, and it retires once that is ready."""

    model: str
    replica: str
    source: str
    to: Placement

    @property
    def why(self) -> str:
        return f"GPU {self.source} keeps missing maxWait, so {self.replica} moves to {self.to.gpu}"


def is_settled(model: ModelDeployment) -> bool:
    """Whether its rollout is complete. Only then may one of its replicas move."""
    progressing = find(model.status.conditions, "Progressing")
    return progressing is not None and progressing.reason == "Complete"


def rebalance(
    loads: list[GpuLoad], models: Mapping[str, tuple[ModelDeployment, ModelSize]], since_last_move: float
) -> Move | None:
    """Returns the best move of a replica of one of `models`, if any is worth making.

    `since_last_move` counts from a move's end, and is 0 while one is under way.
    """
    if since_last_move < CALM_SECONDS:
        return None
    for source in sorted(filter(keeps_missing, loads), key=_misses, reverse=True):
        moves = [
            move
            for resident in source.residents
            if resident.model in models and resident.usage.age >= STAY_SECONDS and not resident.multi_gpu
            for move in _moves(resident, *models[resident.model], source, loads)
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
    """Returns each move of this replica that is worth making, with the worse crowding that it leaves."""
    limit, relieved = source.crowding() - _WORTH, source.crowding(-source.burden(mover))
    roomy = [load for load in loads if load is not source and has_room(load, mover)]
    after = {load.name: max(relieved, load.crowding(load.burden(mover))) for load in roomy}
    roomy = [load for load in roomy if after[load.name] <= limit]
    found = options(model, size, roomy)
    if isinstance(found, Problem):
        return []
    left = replace(source, residents=tuple(each for each in source.residents if each is not mover))
    rest = [left if load is source else load for load in loads]
    # The present length is worked out again, since a resident's floor does not give it.
    here = options(model, size, [replace(left, free_host_memory=None)])
    length = 0 if isinstance(here, Problem) else here[0][1].footprint.max_model_len
    adapted = not isinstance(here, Problem) and here[0][1].adapted
    images = not isinstance(here, Problem) and here[0][1].image_memory > 0
    return [
        (after[load.name], Move(mover.model, mover.name, source.name, option))
        for load, option in found
        # A move does not gather a model's replicas, shorten its requests or cost it adapters or images.
        if siblings(mover.model, load, rest) <= siblings(mover.model, left, rest)
        and option.footprint.max_model_len >= length
        and option.adapted >= adapted
        and not (images and option.text_only)
    ]


def has_room(load: GpuLoad, mover: Resident) -> bool:
    """Whether it could load there now. A load cannot be paused, so in a peak it adds to the misses."""
    held = sum(
        other.overhead
        + (1.0 if other.always_awake else other.usage.busy_now) * (load.turn_of(other) - other.overhead)
        for other in load.residents
    )
    return held + load.turn_of(mover) <= load.capacity


def _misses(load: GpuLoad) -> int:
    return sum(each.usage.misses for each in load.residents)


def keeps_missing(load: GpuLoad) -> bool:
    return _misses(load) >= MANY_MISSES or any(each.usage.keeps_missing for each in load.residents)
