"""How an unquantized matrix is stored, and how a rank cuts its part out of it."""

import math
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from hotseat_engine.models.tensors import ALL, DType, Matrix, MatrixSlice, Part, Wanted, Weight


class Dense(msgspec.Struct, frozen=True, tag=True):
    """A matrix is one tensor of floats, in the checkpoint and in the image."""

    implementation: ClassVar[str] = "hotseat_engine.models.formats.dense.method:DenseMethod"

    def stored(self, taken: MatrixSlice) -> Iterator[tuple[str, Wanted]]:
        *stack, outputs, inputs = taken.whole_shape
        yield (
            taken.source,
            Wanted((*stack, inputs, outputs) if taken.transposed else (*stack, outputs, inputs)),
        )

    def weights(self, matrix: Matrix, dtype: DType) -> Iterator[Weight]:
        yield Weight(matrix.name, matrix.shape, dtype, [_part(taken) for taken in matrix.slices])


def _part(taken: MatrixSlice) -> Part:
    """The slice as a cut of its tensor, in the order [experts, outputs, inputs]."""
    stack, own = ((taken.stack[0],), (taken.stack[1],)) if taken.stack else ((), ())
    outputs, inputs = taken.outputs, taken.inputs
    rows = taken.rows + (ALL,) * (len(outputs) - len(taken.rows))
    if not taken.transposed:
        stored, view = (*stack, math.prod(outputs), inputs), (*stack, *outputs, inputs)
        return Part(taken.source, stored, (*own, *rows, taken.columns), view)
    stored, view = (*stack, inputs, math.prod(outputs)), (*stack, inputs, *outputs)
    inputs_last = (*range(len(stack)), *range(len(stack) + 1, len(view)), len(stack))
    return Part(taken.source, stored, (*own, taken.columns, *rows), view, inputs_last)
