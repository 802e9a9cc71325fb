"""The product with a quantized matrix, which is read from memory once.

In `dots.py` the inputs are multiplied by the codes as they come, and scales and zeros apply to the sum over a
step of columns. For `outer.py` the codes are unpacked to floats, a panel at a time.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotseat_kernels.cpu.host import HAS_FLOAT16, LANES, REGISTERS
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.panels import COLUMNS, pack
from hotseat_kernels.cpu.products import dots, outer, unpack
from hotseat_kernels.cpu.products.dots import BLOCK, PIECE, Block
from hotseat_kernels.cpu.products.parts import count_parts
from hotseat_kernels.interface.linear import Encoding, Quantized

_LONGEST_STEP, _SHORTEST_RUN = 8 * LANES, 16


class _Row(NamedTuple):
    codes: Pointer
    scales: Pointer
    zeros: Pointer | None


class _Plan(NamedTuple):
    """How a row is walked. It is cut into steps, and those into runs of columns that share a scale."""

    encoding: Encoding
    # 0 stands for a whole row.
    group: int
    step: int
    run: int
    lanes: int
    unpacker: unpack.Unpacker
    # True if a few inputs are multiplied as 16-bit integers.
    integers: bool

    @property
    def pitch(self) -> int:
        """The floats in a step of one input: its numbers, minus their sum, and an integer's unit."""
        return self.step + 2 * self.lanes

    def vectors(self) -> list[tuple[int, int]]:
        """For each vector of a step: the first column of its load, and its place in each lane's run."""
        places = len(self.unpacker.factors)
        return [(first, i) for first in range(0, self.step, self.lanes * places) for i in range(places)]

    @property
    def step_bytes(self) -> int:
        return self.step // self.unpacker.per_byte

    def has_zeros(self, row: _Row) -> bool:
        return row.zeros is not None or self.encoding == "int4"

    def zero(self, row: _Row, step: Value) -> Value | float:
        return self.by_lane(row.zeros, step) if row.zeros else 8.0

    def by_lane(self, by_group: Pointer, step: Value) -> Value:
        """Gives each lane of a step the number of its group."""
        runs, per_group = self.step // self.run, self.group // self.run
        if per_group == 1 and runs > 1:
            return (
                (by_group + step * runs).load(runs).lanes([i * runs // self.lanes for i in range(self.lanes)])
            )
        numbers = [by_group[(step * runs + run) // per_group if per_group else 0] for run in range(runs)]
        return Value.joined([step.code.full(0.0, self.lanes // runs).like(number) for number in numbers])


@functools.cache
def _plan(encoding: Encoding, width: int, group: int, dtype: torch.dtype) -> _Plan:
    unpacker, longest = unpack.unpacker(encoding), math.gcd(width, _LONGEST_STEP)
    run, places = math.gcd(longest, group), len(unpacker.factors)
    step, integers = max(run, min(LANES * places, longest)), encoding == "int4" and dtype != torch.float32
    return _Plan(encoding, group, step, run, min(step // places, LANES), unpacker, integers)


def can_read(weight: Quantized) -> bool:
    whole_runs = not math.gcd(weight.shape[1], _group(weight)) % _SHORTEST_RUN
    return whole_runs and HAS_FLOAT16 and weight.column_groups is None


def dots_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    return _launch(_dots, x, _ordered(x, weight), weight, bias)


def outer_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    return _launch(_outer, x, outer.tiled(_ordered(x, weight)), weight, bias)


def _group(weight: Quantized) -> int:
    return weight.group if weight.scales.shape[1] > 1 else 0


def _ordered(x: Tensor, weight: Quantized) -> Tensor:
    return x.contiguous() if weight.order is None else x.index_select(1, weight.order)


def _launch(kernel: Kernel, x: Tensor, inputs: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    (count, width), (rows, groups) = x.shape, weight.scales.shape
    out = x.new_empty(count, rows)
    kernel(
        count * width * rows, inputs, weight.codes, weight.scales, weight.zeros, weight.row_scales, groups,
        bias, out, count, width, rows, count_parts(),
        plan=_plan(weight.encoding, width, _group(weight), x.dtype),
    )  # fmt: skip
    return out


@Kernel
def _dots(
    code: Code,
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    row_scales: Pointer | None,
    groups: Value,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
    *,
    plan: _Plan,
) -> None:
    matrix = _Matrix(plan, BLOCK, _Row(codes, scales, zeros), row_scales, width, groups)
    dots.product(matrix, x, bias, out, count, width, rows, parts)


@Kernel
def _outer(
    code: Code,
    tiles: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    row_scales: Pointer | None,
    groups: Value,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
    *,
    plan: _Plan,
) -> None:
    matrix = _Matrix(plan, COLUMNS, _Row(codes, scales, zeros), row_scales, width, groups)
    floats, per_lane = code.scratch(COLUMNS * outer.CUT), len(plan.unpacker.factors)
    places = [lane * per_lane + i for i in range(per_lane) for lane in range(plan.lanes)]

    def packed(row: Value, k: Value, depth: Value, panel: Pointer) -> None:
        with code.when(k.equals(0)):
            matrix.widen_scales(row, COLUMNS, 0)
        # A cut at a time, the floats stay in the L1 cache.
        for at in code.range(0, depth, outer.CUT):
            size = (depth - at).at_most(outer.CUT)
            matrix.unpack(row, k + at, size, floats)
            pack(code, floats, outer.CUT, panel + at * COLUMNS, size, places)

    outer.product(packed, codes, width // plan.unpacker.per_byte, tiles, bias, out, count, width, rows, parts)


def _columns(plan: _Plan, x: Pointer) -> list[Value]:
    """Loads a step of one input in the order of the codes' vectors."""
    places = len(plan.unpacker.factors)
    span = plan.lanes * places
    return [(x + first).load(span).lanes(range(i, span, places)) for first, i in plan.vectors()]


class _Matrix:
    """A `dots.Matrix` of codes. It owns the scales and zeros of the `size` rows at hand, as floats.

    A tile of inputs lies as [steps, inputs, pitch].
    """

    inputs = 4

    def __init__(
        self, plan: _Plan, size: int, first: _Row, row_scales: Pointer | None, width: Value, groups: Value
    ) -> None:
        self._code, self._plan, self._size, self._width, self._groups = width.code, plan, size, width, groups
        self._first, self._row_scales = first, row_scales
        self._scales, self._zeros = (width.code.scratch(groups * size) for _ in range(2))
        self.length = width // plan.step * plan.pitch

    def widen(self, x: Pointer, tile: Pointer, index: Value, held: Value) -> None:
        plan = self._plan
        for step in x.code.range(0, self._width // plan.step):
            target, columns = tile + (step * held + index) * plan.pitch, _columns(plan, x + step * plan.step)
            if plan.integers:
                vectors, whole, unit = unpack.to_int16(columns)
                (target + plan.step + plan.lanes).store(unit)
                # This also passes on a NaN, which no integer holds.
                columns = [own * unit + column * 0.0 for own, column in zip(whole, columns, strict=True)]
            else:
                vectors = [columns[at] * plan.unpacker.factors[i] for at, (_, i) in enumerate(plan.vectors())]
            for at, vector in enumerate(vectors):
                (target + at * plan.lanes).store(vector)
            (target + plan.step).store(sum(columns[1:], columns[0]) * -1.0)

    def begin(self, block: Block) -> None:
        for piece in self._code.range(0, QUAD):
            self.widen_scales(block.top + piece * block.apart, PIECE, piece * PIECE)

    def widen_scales(self, row: Value, rows: int, slot: Value | int) -> None:
        """Puts the scales and zeros of these rows in the slots from `slot` on."""
        source, target, count = row * self._groups, self._groups * slot, self._groups * rows
        wide = rows * -(-BLOCK // rows)
        whole = count - count % wide
        for start, stop, lanes in ((0, whole, wide), (whole, count, rows))[: 1 + (rows < wide)]:
            for at in self._code.range(start, stop, lanes):
                (self._scales + target + at).store(unpack.scales(self._first.scales + source + at, lanes))
                if zeros := self._first.zeros:
                    signed = self._plan.encoding == "int8"
                    (self._zeros + target + at).store(
                        unpack.integers(zeros + source + at, lanes, signed=signed)
                    )

    def multiply(self, block: Block, tile: Pointer, inputs: int, sums: Pointer) -> None:
        # Each sum takes two registers here, so more inputs leave room for fewer rows.
        code, plan, count = self._code, self._plan, max(3 + REGISTERS // 16 - inputs, 1)
        ahead = self._width * block.step // plan.unpacker.per_byte
        for top in code.range(0, BLOCK, count):
            indices = [top + row for row in range(count)]
            rows = [self._row(block.row(i), i % QUAD * PIECE + i // QUAD) for i in indices]
            totals = [[Variable(code.full(0.0, plan.lanes)) for _ in rows] for _ in range(inputs)]
            for step in code.range(0, self._width // plan.step, hot=True):
                # One input's rows come in streams, which the CPU prefetches by itself.
                for row in rows if inputs > 1 else ():
                    (row.codes + step * plan.step_bytes + ahead).prefetch()
                own = [tile + (step * inputs + i) * plan.pitch for i in range(inputs)]
                partial = _step(plan, own, rows, step)
                for r, row in enumerate(rows):
                    scale = plan.by_lane(row.scales, step)
                    for i in range(inputs):
                        totals[i][r].now += partial[i][r] * scale
            dots.store_sums(totals, sums + top)

    def scaled(self, sums: Value, row: Value, count: int) -> Value:
        sums *= self._plan.unpacker.rest
        return sums * (self._row_scales + row).load(count) if self._row_scales else sums

    def unpack(self, top: Value, k: Value, depth: Value, floats: Pointer) -> None:
        """Writes these columns' weights as [rows, CUT], each step in the order of the codes' vectors."""
        code, plan, unpacker = self._code, self._plan, self._plan.unpacker
        for index in code.range(0, self._size):
            row = self._row(top + index, index)
            for step in code.range(k // plan.step, (k + depth) // plan.step):
                codes, scale = row.codes + step * plan.step_bytes, plan.by_lane(row.scales, step)
                if self._row_scales:
                    scale *= self._row_scales[top + index]
                target = floats + index * outer.CUT + (step * plan.step - k)
                for at, (first, i) in enumerate(plan.vectors()):
                    value = unpacker.column(codes + first // unpacker.per_byte, plan.lanes, i)
                    value *= unpacker.factors[i] * unpacker.rest
                    value = value - plan.zero(row, step) if plan.has_zeros(row) else value
                    (target + at * plan.lanes).store(value * scale)

    def _row(self, row: Value, slot: Value) -> _Row:
        codes = self._first.codes + row * (self._width // self._plan.unpacker.per_byte)
        at = slot * self._groups
        return _Row(codes, self._scales + at, self._first.zeros and self._zeros + at)


def _step(plan: _Plan, inputs: list[Pointer], rows: list[_Row], step: Value) -> list[list[Value]]:
    """The products of one step before their scales, as [inputs][rows]."""
    lanes, unpacker, codes = plan.lanes, plan.unpacker, [row.codes + step * plan.step_bytes for row in rows]
    sums = [[step.code.full(-0.0, lanes)] * len(rows) for _ in inputs]
    if plan.has_zeros(rows[0]):
        sums = [[(x + plan.step).load(lanes) * plan.zero(row, step) for row in rows] for x in inputs]
    if plan.integers:
        for r, start in enumerate(codes):
            for x, own in zip(inputs, sums, strict=True):
                own[r] += unpack.int4_dot(start, x, lanes) * (x + plan.step + lanes).load(lanes)
            if len(inputs) > 1:
                step.code.forget_loads()
        return sums
    for at, (first, i) in enumerate(plan.vectors()):
        weights = [unpacker.column(start + first // unpacker.per_byte, lanes, i) for start in codes]
        for x, own in zip(inputs, sums, strict=True):
            for r, weight in enumerate(weights):
                own[r] += (x + at * lanes).load(lanes) * weight
        if len(inputs) > 1 and i == len(unpacker.factors) - 1:
            step.code.forget_loads()
    return sums
