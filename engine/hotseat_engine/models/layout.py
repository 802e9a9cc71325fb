"""Where each of a rank's tensors lies in the weight image, which is also the start of the arena."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import Matrix, Shape, Shard, Wanted, Weight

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


def matrices(weights: Iterable[Weight]) -> dict[str, Matrix]:
    """The linear layers and stacks of experts that these weights belong to, by name."""
    return {weight.matrix.name: weight.matrix for weight in weights if weight.matrix}


def stored_tensors(spec: ModelSpec) -> dict[str, Wanted]:
    """The tensors that the checkpoint must hold, without the drafter's."""
    weights = list(spec.with_shard(Shard()).weights())
    wanted = {part.source: Wanted(part.stored) for each in weights if not each.matrix for part in each.parts}
    for matrix in matrices(weights).values():
        wanted.update(tensor for taken in matrix.slices for tensor in spec.format.stored(taken))
    return wanted


def stored_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return {name: wanted.shape for name, wanted in stored_tensors(spec).items()}
