"""Where each of a rank's tensors lies in the weight image, which is also the start of the arena."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hotseat_engine.models.formats import Format
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import Matrix, Shape, Shard, Wanted, Weight

_ALIGNMENT = 256


@dataclass(frozen=True)
class Layout:
    # The model's weights, then the drafter's and then the tower's, each with its offset in bytes.
    weights: list[tuple[Weight, int]]
    drafter: list[tuple[Weight, int]]
    tower: list[tuple[Weight, int]]
    size: int


def layout(spec: ModelSpec) -> Layout:
    size = 0

    def place(weights: Iterable[Weight]) -> list[tuple[Weight, int]]:
        nonlocal size
        placed = []
        for weight in weights:
            placed.append((weight, size))
            size += math.ceil(weight.size / _ALIGNMENT) * _ALIGNMENT
        return placed

    drafter = spec.drafter.weights() if spec.drafter else ()
    tower = spec.tower.weights(spec) if spec.tower else ()
    return Layout(place(spec.weights()), place(drafter), place(tower), size)


def matrices(weights: Iterable[Weight]) -> dict[str, Matrix]:
    """The linear layers and stacks of experts that these weights belong to, by name."""
    return {weight.matrix.name: weight.matrix for weight in weights if weight.matrix}


def stored_tensors(spec: ModelSpec) -> dict[str, Wanted]:
    """The tensors that the checkpoint must hold, without the drafter's."""
    whole = spec.with_shard(Shard())
    tower = stored_for(list(spec.tower.weights(whole)), spec.tower.format) if spec.tower else {}
    return stored_for(list(whole.weights()), spec.format) | tower


def stored_for(weights: list[Weight], format: Format) -> dict[str, Wanted]:
    """The checkpoint's tensors that these weights are made of."""
    wanted = {part.source: Wanted(part.stored) for each in weights if not each.matrix for part in each.parts}
    for matrix in matrices(weights).values():
        wanted.update(tensor for taken in matrix.slices for tensor in format.stored(taken))
    return wanted


def stored_shapes(spec: ModelSpec) -> dict[str, Shape]:
    return {name: wanted.shape for name, wanted in stored_tensors(spec).items()}
