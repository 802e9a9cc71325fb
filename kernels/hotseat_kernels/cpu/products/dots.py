"""The product for few inputs, as dot products. Weights are widened in registers, and so are read once.

A block of weights is four pieces of three rows. For several tiles of inputs the pieces are adjacent, and the
next block is prefetched meanwhile. A single tile waits for memory, so its pieces come from four distant
streams, which a core reads half again as fast as one.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hotseat_kernels.cpu.host import LANES, REGISTERS
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.products.parts import count_parts, span

# A block is multiplied by every tile of inputs while it is in the L1 cache.
PIECE = 3
BLOCK = QUAD * PIECE
# Inputs are widened in batches of at most this many, and this many numbers, since they go on the stack.
_BATCH, _BATCH_NUMBERS = 48, 2**18
_LINE_BYTES = 64


@dataclass(frozen=True)
class Block:
    """Its pieces begin at row `top`, and are this many rows `apart`. Tiles take their rows in turn."""

    top: Value
    apart: Value
    # How many rows further on the next block begins.
    step: Value
    # How many tiles of inputs it is multiplied by.
    tiles: Value

    def row(self, index: Value) -> Value:
        return self.top + index % QUAD * self.apart + index // QUAD

    def pace(self, numbers: int) -> Value:
        """How far to prefetch while a tile reads this many weights, so as to reach the next block evenly.

        A single tile prefetches nothing, since the CPU's own prefetcher does better with streams.
        """
        return ((self.tiles + (numbers - 1)) // self.tiles).unless(self.tiles.equals(1), 0)


class Matrix(Protocol):
    """Weights in some format, with the layout in which they want their inputs."""

    # A tile has up to this many inputs, and each takes this many floats.
    inputs: int
    length: Value

    def widen(self, x: Pointer, tile: Pointer, index: Value, held: Value) -> None:
        """Writes one of a tile's `held` inputs."""

    def begin(self, block: Block) -> None:
        """Prepares for the block's tiles."""

    def multiply(self, block: Block, tile: Pointer, inputs: int, sums: Pointer) -> None:
        """Leaves a tile's products in `sums`, through `store_sums`."""

    def scaled(self, sums: Value, row: Value, count: int) -> Value:
        """Turns the sums of `count` rows into their products."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Two quads must divide the width, and there must be a whole block."""
    (count, width), rows = x.shape, weight.shape[0]
    out, lanes = x.new_empty(count, rows), math.gcd(width // 2, LANES)
    _dots(
        count * width * rows,
        x.contiguous(),
        weight,
        bias,
        out,
        count,
        width,
        rows,
        count_parts(),
        lanes=lanes,
    )
    return out


@Kernel
def _dots(
    code: Code,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
    *,
    lanes: int,
) -> None:
    product(_Floats(weight, width, lanes), x, bias, out, count, width, rows, parts)


def product(
    matrix: Matrix,
    x: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
) -> None:
    """A task is a batch of inputs with a part of the weights."""
    code, most = x.code, matrix.inputs
    batch = ((code.integer(_BATCH_NUMBERS // most) // width).at_least(1) * most).at_most(_BATCH)
    wide, sums = code.scratch(batch * matrix.length), code.scratch(most * (BLOCK + QUAD))
    widened, blocks = Variable(code.integer(0)), (rows + BLOCK - 1) // BLOCK
    for task in code.tasks((count + batch - 1) // batch * parts):
        first, part = task // parts * batch, task % parts
        inputs = (count - first).at_most(batch)
        with code.when(widened.now < first + inputs):
            for i in code.range(0, inputs):
                at = i // most * most
                tile, held = wide + at * matrix.length, (inputs - at).at_most(most)
                matrix.widen(x + (first + i) * width, tile, i - at, held)
            widened.now = first + inputs
        (start, stop), tiles = span(part, parts, blocks), (inputs + most - 1) // most
        own = stop - start
        # The last part may overlap the one before.
        top, alone = (start * BLOCK).at_most(rows - own * BLOCK), tiles.equals(1)
        step, apart = code.integer(BLOCK).unless(alone, PIECE), code.integer(PIECE).unless(alone, own * PIECE)
        for index in code.range(0, own):
            matrix.begin(block := Block(top + index * step, apart, step, tiles))
            for at in code.range(0, inputs, most):
                held = (inputs - at).at_most(most)
                for size in range(1, most + 1):
                    with code.when(held.equals(size)):
                        matrix.multiply(block, wide + at * matrix.length, size, sums)
                for i in code.range(0, held):
                    _finish(matrix, block, sums + i * (BLOCK + QUAD), bias, out + (first + at + i) * rows)


def _finish(matrix: Matrix, block: Block, sums: Pointer, bias: Pointer | None, out: Pointer) -> None:
    ordered = sums.load(BLOCK).lanes([piece + i * QUAD for piece in range(QUAD) for i in range(PIECE)])
    for size, applies in (
        (BLOCK, block.apart.equals(PIECE)),
        (PIECE, sums.code.integer(PIECE) < block.apart),
    ):
        with sums.code.when(applies):
            for at in range(0, BLOCK, size):
                row = block.top + block.apart * (at // PIECE)
                result = matrix.scaled(ordered.lanes(range(at, at + size)), row, size)
                (out + row).store(result if bias is None else result + (bias + row).load(size))


def store_sums(totals: list[list[Variable]], sums: Pointer) -> None:
    """Takes [inputs][rows], for up to a quad of rows. It overwrites the sums of the quad's further rows."""
    for i, own in enumerate(totals):
        (sums + i * (BLOCK + QUAD)).store(Value.sums([total.now for total in own]))


class _Floats:
    """A `Matrix` of floats. A step is two vectors, and a tile lies as [steps, inputs, 2, lanes]."""

    # Its sums fill three quarters of the registers.
    inputs = 4 if REGISTERS == 16 else 6

    def __init__(self, weight: Pointer, width: Value, lanes: int) -> None:
        self._code, self._weight, self._lanes, self.length = weight.code, weight, lanes, width
        self._ahead = Variable(weight.code.integer(0))

    def widen(self, x: Pointer, tile: Pointer, index: Value, held: Value) -> None:
        for k in self._code.range(0, self.length, 2 * self._lanes):
            for odd in (False, True):
                (tile + k * held + (index * 2 + int(odd)) * self._lanes).store(self._vector(x + k, odd))

    def begin(self, block: Block) -> None:
        self._ahead.now = (block.top + block.step) * self.length

    def multiply(self, block: Block, tile: Pointer, inputs: int, sums: Pointer) -> None:
        code, lanes, width, step = self._code, self._lanes, self.length, 2 * self._lanes
        count = QUAD if (inputs + 1) * QUAD < REGISTERS else QUAD - 1
        pace = block.pace(count * step)
        for first in code.range(0, BLOCK, count):
            rows = [self._weight + block.row(first + row) * width for row in range(count)]
            totals = [[Variable(code.full(0.0, lanes)) for _ in rows] for _ in range(inputs)]
            for k in code.range(0, width, step, hot=True):
                for line in range(0, count * step, _LINE_BYTES // self._weight.dtype.itemsize):
                    (self._weight + self._ahead.now + line).prefetch()
                self._ahead.now += pace
                for odd in (False, True):
                    weights = [self._vector(row + k, odd) for row in rows]
                    for i, own in enumerate(totals):
                        numbers = (tile + k * inputs + (i * 2 + odd) * lanes).load(lanes)
                        for total, weight in zip(own, weights, strict=True):
                            total.now += numbers * weight
                    code.forget_loads()
            store_sums(totals, sums + first)

    def scaled(self, sums: Value, row: Value, count: int) -> Value:
        return sums

    def _vector(self, step: Pointer, odd: bool) -> Value:
        if step.dtype == torch.bfloat16:
            return step.load_pairs(self._lanes).widened(odd)
        return (step + odd * self._lanes).load(self._lanes)
