"""The product for many inputs, as outer products. Weights are packed into panels as they are needed."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.panels import COLUMNS, ROWS, multiply, pack
from hotseat_kernels.cpu.products.parts import count_parts, span

# A panel is at most this deep, so that it stays in the L2 cache. It is cut at multiples of `CUT`.
_DEPTH, CUT = 768, 128
# A batch of tiles shares each panel. It has about this many numbers, within these counts of tiles.
_BATCH_NUMBERS, _LEAST_TILES, _MOST_TILES = 2**17, 96 // ROWS, 384 // ROWS
# The last tiles may have this many fewer rows, so that few rows are padding.
_FEWER = ROWS // 3


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Two quads must divide the width, and there must be a whole panel."""
    (count, width), rows = x.shape, weight.shape[0]
    out = x.new_empty(count, rows)
    _outer(count * width * rows, tiled(x), weight, bias, out, count, width, rows, count_parts())
    return out


def tiled(x: Tensor) -> Tensor:
    """Returns the inputs in float32, in the order in which they are read: [tiles, quads, ROWS, QUAD]."""
    count, width = x.shape
    tiles = x.new_empty(-(-count // ROWS) * ROWS, width, dtype=torch.float32)
    _tiled(count * width, x.contiguous(), tiles, count, width)
    return tiles


@Kernel
def _tiled(code: Code, x: Pointer, tiles: Pointer, count: Value, width: Value) -> None:
    for tile in code.tasks((count + (ROWS - 1)) // ROWS):
        for row in code.range(0, ROWS):
            source = x + (_first_row(tile, count) + row).at_most(count - 1) * width
            for k in code.range(0, width, QUAD):
                (tiles + (tile * width + k) * ROWS + row * QUAD).store((source + k).load(QUAD))


@Kernel
def _outer(
    code: Code,
    tiles: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
) -> None:
    def packed(row: Value, k: Value, depth: Value, panel: Pointer) -> None:
        pack(code, weight + row * width + k, width, panel, depth)

    product(packed, weight, width, tiles, bias, out, count, width, rows, parts)


def product(
    packed: Callable[[Value, Value, Value, Pointer], None],
    weight: Pointer,
    stride: Value,
    tiles: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
) -> None:
    """A task is a batch of tiles with a part of the weights.

    `packed` writes the panel of a first row, a first column and a depth. `weight` and its rows' `stride`
    serve only to prefetch.
    """
    code, all_tiles, panels = out.code, (count + (ROWS - 1)) // ROWS, (rows + (COLUMNS - 1)) // COLUMNS
    panel, sums = code.scratch(_DEPTH * COLUMNS), code.scratch(_MOST_TILES * ROWS * COLUMNS)
    most = (code.integer(_BATCH_NUMBERS // ROWS) // width).at_least(_LEAST_TILES).at_most(_MOST_TILES)
    batches, cuts = (all_tiles + most - 1) // most, (width + (_DEPTH - 1)) // _DEPTH
    deepest = (width + cuts * CUT - 1) // (cuts * CUT) * CUT
    for task in code.tasks(batches * parts):
        batch, part = task // parts, task % parts
        first, stop = all_tiles * batch // batches, all_tiles * (batch + 1) // batches
        # The next panel's weights are prefetched evenly, twice for each quad of this one's tiles.
        turns = (stop - first) * width * 2 // QUAD
        pace = (stride * COLUMNS + turns - 1) // turns
        for index in code.range(*span(part, parts, panels)):
            # The last panel may overlap the one before.
            row = (index * COLUMNS).at_most(rows - COLUMNS)
            start = code.full(0.0, COLUMNS) if bias is None else (bias + row).load(COLUMNS)
            for at in code.range(0, (stop - first) * (ROWS * COLUMNS), COLUMNS):
                (sums + at).store(start)
            ahead = Variable((row + COLUMNS) * stride)

            def prefetch(ahead: Variable = ahead, pace: Value = pace) -> None:
                for _ in range(2):
                    (weight + ahead.now).prefetch()
                    ahead.now += pace

            for k in code.range(0, width, deepest):
                depth = (width - k).at_most(deepest)
                packed(row, k, depth, panel)
                for tile in code.range(first, stop):
                    own, token = sums + (tile - first) * (ROWS * COLUMNS), _first_row(tile, count)
                    size = _first_row(tile + 1, count) - token
                    stored = size.at_most(count - token).unless(k + depth < width, 0)
                    for i in code.range(0, stored):
                        (out + (token + i) * rows + row).prefetch()
                    _add(own, tiles + (tile * width + k) * ROWS, size, panel, depth, prefetch)
                    for i in code.range(0, stored):
                        (out + (token + i) * rows + row).store((own + i * COLUMNS).load(COLUMNS))


def _add(
    sums: Pointer, tile: Pointer, size: Value, panel: Pointer, depth: Value, prefetch: Callable[[], None]
) -> None:
    code = sums.code
    for count in (ROWS, ROWS - _FEWER):
        with code.when(size.equals(count)):
            # Summing each panel from zero keeps the rounding error of a wide row small.
            zeros = [code.full(0.0, COLUMNS)] * count
            after = multiply(code, zeros, tile, QUAD, panel, depth, stride=ROWS, run=QUAD, meanwhile=prefetch)
            for i, total in enumerate(after):
                (sums + i * COLUMNS).store(total + (sums + i * COLUMNS).load(COLUMNS))


def _first_row(tile: Value, count: Value) -> Value:
    tiles = (count + (ROWS - 1)) // ROWS
    whole = (tiles - (tiles * ROWS - count) // _FEWER).at_least(0)
    return tile * ROWS - (tile - whole).at_least(0) * _FEWER
