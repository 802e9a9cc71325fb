"""Where each of a rank's tensors lies in the weight image, which is also the start of the arena."""

import math
from dataclasses import dataclass

from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import Shape, Shard, Weight

_ALIGNMENT = 256


@dataclass(frozen=True)
class Layout:
    # The model's weights and then the drafter's, each with its offset in bytes.
    weights: list[tuple[Weight, int]]
    drafter: list[tuple[Weight, int]]
    size: int


def layout(spec: ModelSpec) -> Layout:
    size = 0

    def place(model: ModelSpec | None) -> list[tuple[Weight, int]]:
        nonlocal size
        placed = []
        for weight in model.weights() if model else ():
            placed.append((weight, size))
            size += math.ceil(weight.size / _ALIGNMENT) * _ALIGNMENT
        return placed

    return Layout(place(spec), place(spec.drafter), size)


def stored_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """The tensors that the checkpoint must hold, without the drafter's."""
    whole = spec.with_shard(Shard())
    return {part.source: part.stored for weight in whole.weights() for part in weight.parts}
