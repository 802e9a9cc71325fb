"""The low-rank updates of a step's adapters. A task is a tile of one adapter's tokens, with one segment."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hotseat_kernels.cpu.host import LANES
from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface.linear import LORA_FIELDS, AdapterBatch, AddLora, Site

_ROWS = 4
# How many numbers ahead the two matrices are prefetched. One is read in a row, and the other by columns.
_A_AHEAD, _B_AHEAD = 1024, 96
_LINE_BYTES = 64


def lora(batch: AdapterBatch) -> AddLora:
    tokens, slots = len(batch.slots), len(batch.weights)
    tiles, count = batch.slots.new_empty(tokens // _ROWS + slots, _ROWS), batch.slots.new_empty(1)
    # It has no tasks to share, and so claims no work.
    _group(0, batch.slots, tiles, count, tokens, slots)
    return partial(_add, batch, tiles, count)


@Kernel
def _group(code: Code, slots: Pointer, tiles: Pointer, count: Pointer, tokens: Value, last: Value) -> None:
    """Fills `count` tiles as the reference's `token_tiles` does, but in a way that can be replayed."""
    filled = Variable(code.integer(0))
    for slot in code.range(1, last + 1):
        for token in code.range(0, tokens):
            with code.when((slots[token] - slot).equals(0)):
                (tiles + filled.now).store(token)
                filled.now += 1
        for at in code.range(filled.now, (filled.now + (_ROWS - 1)) // _ROWS * _ROWS):
            (tiles + at).store(code.integer(-1))
            filled.now += 1
    count.store(filled.now // _ROWS)


def _add(batch: AdapterBatch, tiles: Tensor, count: Tensor, out: Tensor, x: Tensor, site: Site) -> None:
    (tokens, outputs), tables, weights = out.shape, batch.tables, batch.weights
    _lora(
        tokens * batch.rank * (site.inputs + outputs),
        out, x.contiguous(), tiles, batch.slots, tables, weights, count, tables.shape[1],
        weights.shape[1], batch.rank, site.entry, len(site.widths), site.inputs, outputs,
    )  # fmt: skip


@Kernel
def _lora(
    code: Code,
    out: Pointer,
    x: Pointer,
    tiles: Pointer,
    slots: Pointer,
    tables: Pointer,
    weights: Pointer,
    tile_count: Pointer,
    table_stride: Value,
    weight_stride: Value,
    most_rank: Value,
    entry: Value,
    segments: Value,
    inputs: Value,
    outputs: Value,
) -> None:
    one_hot = x.dtype == torch.int64
    wide, low = code.scratch(1 if one_hot else inputs * _ROWS), code.scratch(most_rank * _ROWS)
    for task in code.tasks(tile_count[0] * segments):
        tile = tiles + task // segments * _ROWS
        slot, held = slots[tile[0]] - 1, Variable(code.integer(_ROWS))
        for row in reversed(range(1, _ROWS)):
            with code.when(tile[row] < 0):
                held.now = code.integer(row)
        fields = tables + slot * table_stride + (entry + task % segments) * LORA_FIELDS
        first, width, rank = fields[0], fields[1], fields[2]
        a, b = (weights + slot * weight_stride + fields[field] for field in (3, 4))
        for count in range(1, _ROWS + 1):
            with code.when(code.integer(0) < rank), code.when(held.now.equals(count)):
                tokens = [tile[row] for row in range(count)]
                if one_hot:
                    _look_up(code, low, [x[token] for token in tokens], a, inputs, rank)
                else:
                    _shrink(code, low, [x + token * inputs for token in tokens], a, inputs, rank, wide)
                _expand(code, [out + token * outputs + first for token in tokens], low, b, width, rank)


def _look_up(code: Code, low: Pointer, ids: list[Value], a: Pointer, inputs: Value, rank: Value) -> None:
    for row in code.range(0, rank):
        for index, token in enumerate(ids):
            (low + row * _ROWS + index).store((a + row * inputs + token).load(1))


def _shrink(
    code: Code, low: Pointer, xs: list[Pointer], a: Pointer, inputs: Value, rank: Value, wide: Pointer
) -> None:
    """Leaves each token's product with A in `low`, as [rank, _ROWS]."""
    wides = [wide + inputs * index for index in range(len(xs))]
    for lanes, start, stop in _spans(code, inputs, len(xs)):
        for at in code.range(start, stop, lanes):
            for x, target in zip(xs, wides, strict=True):
                (target + at).store((x + at).load(lanes))
    for row in code.range(0, rank):
        own, sums = a + row * inputs, [code.full(0.0)] * len(xs)
        for lanes, start, stop in _spans(code, inputs, len(xs)):
            totals = [Variable(code.full(0.0, lanes)) for _ in xs]
            for at in code.range(start, stop, lanes):
                _prefetch(own + at + _A_AHEAD, lanes)
                weight = (own + at).load(lanes)
                for total, numbers in zip(totals, wides, strict=True):
                    total.now += (numbers + at).load(lanes) * weight
            sums = [before + total.now.sum() for before, total in zip(sums, totals, strict=True)]
        for index, result in enumerate(sums):
            (low + row * _ROWS + index).store(result)


def _expand(code: Code, outs: list[Pointer], low: Pointer, b: Pointer, width: Value, rank: Value) -> None:
    for lanes, start, stop in _spans(code, width, len(outs)):
        for at in code.range(start, stop, lanes):
            totals = [Variable((out + at).load(lanes)) for out in outs]
            for row in code.range(0, rank):
                own = b + row * width + at
                _prefetch(own + _B_AHEAD, lanes)
                weight = own.load(lanes)
                for index, total in enumerate(totals):
                    total.now += weight * low[row * _ROWS + index]
            for out, total in zip(outs, totals, strict=True):
                (out + at).store(total.now)


def _prefetch(numbers: Pointer, count: int) -> None:
    for at in range(0, count, _LINE_BYTES // numbers.dtype.itemsize):
        (numbers + at).prefetch()


def _spans(code: Code, size: Value, tokens: int) -> Iterator[tuple[int, Value, Value]]:
    """Covers a row with vectors and then single numbers. The tokens' sums fill up to eight registers."""
    lanes = LANES * (4 if tokens <= 2 else 2)
    whole = size - size % lanes
    yield lanes, code.integer(0), whole
    yield 1, whole, size
