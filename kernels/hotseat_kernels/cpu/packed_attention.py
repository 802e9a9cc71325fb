"""Attention over packed sequences. A task is one head of a run of a sequence's queries.

Queries lie along the lanes of a panel. So both products read keys and values a number at a time, and the
softmax runs down the lanes' columns.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.panels import LANES, ROWS, SQUARE, multiply, pack, unpack
from hotseat_kernels.cpu.rope_write import rope_write
from hotseat_kernels.interface import HeadNorms, PackedHeads, Packing, Rotation
from hotseat_kernels.reference import linear as reference_linear
from hotseat_kernels.reference import packed_attention as reference

# A task's queries share each block of keys and values, which it widens to float32 once.
_QUERIES, _KEYS = 8 * LANES, 16 * ROWS
# From this length, torch's bfloat16 instructions outweigh its cost for each sequence.
_LONG = 128


class PackedAttention:
    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        ends = list(pairwise(packing.starts.tolist()))
        # For each run of queries: its first token, and its sequence's first token and end.
        runs = [(first, start, stop) for start, stop in ends for first in range(start, stop, _QUERIES)]
        self._runs = torch.tensor(runs)
        self._scores = sum((stop - start) ** 2 for start, stop in ends)

    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        packing, dim = self._packing, heads.head_dim
        outrun = (
            reference_linear.CPU_HAS_BFLOAT16 and qkv.dtype == torch.bfloat16 and packing.longest >= _LONG
        )
        if outrun or dim % SQUARE:
            return reference.PackedAttention(packing)(qkv, heads, rotation, norms, sinks, biases)
        queries, keys, values = reference.split_heads(qkv, heads, rotation, norms, rope_write)
        out, reach = qkv.new_empty(len(qkv), heads.heads * dim), 0
        if biases is not None:
            # In this order and with these edges, a key's biases for a panel's queries lie side by side.
            biases, reach = pad(biases.flip(1), (LANES, LANES), "replicate"), biases.shape[1] // 2 + LANES
        # The kernel is given each one's first row, and finds the others by the stride.
        _attend(
            self._scores * heads.heads * dim, queries[0], keys[0], values[0], sinks, biases, self._runs, out,
            len(self._runs), queries.stride(0), keys.stride(0),
            shape=_Shape(heads, packing.causal, packing.window, reach),
        )  # fmt: skip
        return out


@dataclass(frozen=True)
class _Shape:
    heads: PackedHeads
    causal: bool
    window: int
    # A head's row of biases has this many on each side of its middle.
    reach: int

    def seen(self, first: Value, stop: Value, start: Value, end: Value) -> tuple[Value, Value]:
        """Of the keys from `start` to `end`, those that any query from `first` to `stop` sees."""
        if self.window:
            start, end = start.at_least(first - (self.window - 1)), end.at_most(stop + (self.window - 1))
        return start, end.at_most(stop) if self.causal else end


@dataclass(frozen=True)
class _Softmax:
    """A running softmax. Each query has its highest score so far, and sums that are relative to that."""

    queries: Pointer
    weighted: Pointer
    highest: Pointer
    mass: Pointer

    def of_panel(self, at: Value, dim: int) -> "_Softmax":
        return _Softmax(self.queries + at * dim, self.weighted + at * dim, self.highest + at, self.mass + at)


@Kernel
def _attend(
    code: Code,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer | None,
    biases: Pointer | None,
    runs: Pointer,
    out: Pointer,
    count: Value,
    query_row: Value,
    key_row: Value,
    *,
    shape: _Shape,
) -> None:
    heads, dim = shape.heads.heads, shape.heads.head_dim
    softmax = _Softmax(*(code.scratch(_QUERIES * size) for size in (dim, dim, 1, 1)))
    block_keys, block_values = (code.scratch((_KEYS + ROWS) * dim) for _ in range(2))
    scores, rows = code.scratch(_KEYS * LANES), code.scratch(LANES * dim)
    for task in code.tasks(count * heads):
        head, (first, start, end) = task % heads, (runs[task // heads * 3 + i] for i in range(3))
        size, kv_head = (end - first).at_most(_QUERIES), head // (heads // shape.heads.kv_heads)
        for at in code.range(0, size, LANES):
            # Lanes past the sequence's end repeat its last query.
            for i in code.range(0, LANES):
                query = (queries + (first + at + i).at_most(end - 1) * query_row + head * dim).load(dim)
                (rows + i * dim).store(query * shape.heads.scale)
            _begin(code, softmax.of_panel(at, dim), rows, None if sinks is None else sinks[head], dim)
        oldest, stop = shape.seen(first, first + size, start, end)
        for block in code.range(oldest, stop, _KEYS):
            block_end = (block + _KEYS).at_most(stop)
            # A last tile of keys may reach past the block. Its further scores are never read.
            for i in code.range(0, block_end - block + ROWS):
                row = (block + i).at_most(block_end - 1) * key_row + kv_head * dim
                for source, target in ((keys, block_keys), (values, block_values)):
                    (target + i * dim).store((source + row).load(dim))
            for at in code.range(0, size, LANES):
                own = softmax.of_panel(at, dim)
                low, high = shape.seen(first + at, first + at + LANES, block, block_end)
                with code.when(low < high):
                    skipped = (low - block) * dim
                    _score(code, own, block_keys + skipped, scores, high - low, dim)
                    table = None if biases is None else biases + head * (2 * shape.reach + 1)
                    _adjust(code, scores, high - low, first + at - low, table, shape)
                    _take_in(code, own, scores, block_values + skipped, high - low, dim)
        for at in code.range(0, size, LANES):
            own = softmax.of_panel(at, dim)
            unpack(code, own.weighted, rows, dim)
            for i in code.range(0, (size - at).at_most(LANES)):
                mean = (rows + i * dim).load(dim) * (code.full(1.0) / own.mass[i])
                (out + ((first + at + i) * heads + head) * dim).store(mean)


def _begin(code: Code, own: _Softmax, queries: Pointer, sink: Value | None, dim: int) -> None:
    pack(code, [queries + i * dim for i in range(LANES)], own.queries, dim)
    zeros = code.full(0.0, LANES)
    for at in code.range(0, dim * LANES, LANES):
        (own.weighted + at).store(zeros)
    # A sink is a first score, whose value is zero. Without one the highest is finite, as inf - inf is NaN.
    own.highest.store(zeros.like(-1e30 if sink is None else sink))
    own.mass.store(zeros.like(0.0 if sink is None else 1.0))


def _score(code: Code, own: _Softmax, keys: Pointer, scores: Pointer, count: Value, dim: int) -> None:
    for key in code.range(0, count, ROWS):
        rows = [keys + key * dim + row * dim for row in range(ROWS)]
        for row, total in enumerate(
            multiply(code, [code.full(0.0, LANES)] * ROWS, rows, own.queries, dim, unroll=4)
        ):
            (scores + (key + row) * LANES).store(total)


def _adjust(
    code: Code, scores: Pointer, count: Value, lead: Value, biases: Pointer | None, shape: _Shape
) -> None:
    """Caps, biases and masks the scores. The panel's first query comes `lead` tokens after the first key."""
    cap, reach = shape.heads.cap, shape.reach
    if not (cap or reach or shape.causal or shape.window):
        return
    for key in code.range(0, count):
        row = (scores + key * LANES).load(LANES)
        if cap:
            row = (row * (2 / cap)).sigmoid() * (2 * cap) - cap
        if biases is not None:
            row += (biases + (lead - key + reach).at_least(0).at_most(2 * reach + 1 - LANES)).load(LANES)
        # How far each query comes after the key.
        behind = code.lane_numbers(LANES) + (lead - key).as_float()
        if shape.causal or shape.window:
            row = row.unless(behind < (0 if shape.causal else 1 - shape.window), -math.inf)
        if shape.window:
            row = row.unless(behind.like(shape.window - 1) < behind, -math.inf)
        (scores + key * LANES).store(row)


def _take_in(code: Code, own: _Softmax, scores: Pointer, values: Pointer, count: Value, dim: int) -> None:
    before = own.highest.load(LANES)
    highest = Variable(before)
    for key in code.range(0, count):
        highest.now = highest.now.at_least((scores + key * LANES).load(LANES))
    own.highest.store(highest.now)
    fade = (before - highest.now).exp()
    mass = Variable(own.mass.load(LANES) * fade)
    for key in code.range(0, count):
        weights = ((scores + key * LANES).load(LANES) - highest.now).exp()
        (scores + key * LANES).store(weights)
        mass.now += weights
    own.mass.store(mass.now)

    def add(first: Value | int, size: int) -> None:
        sums = [own.weighted + (first + row) * LANES for row in range(size)]
        faded = [total.load(LANES) * fade for total in sums]
        columns = [values + first + row for row in range(size)]
        for target, total in zip(
            sums, multiply(code, faded, columns, scores, count, stride=dim), strict=True
        ):
            target.store(total)

    for first in code.range(0, dim - dim % ROWS, ROWS):
        add(first, ROWS)
    if dim % ROWS:
        add(dim - dim % ROWS, dim % ROWS)
