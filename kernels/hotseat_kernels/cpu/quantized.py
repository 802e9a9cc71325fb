"""The product with a quantized matrix, which is read from memory once.

A few inputs are multiplied by the codes as they come, and scales and zeros apply to the sum over a step of
columns. For many inputs a block of rows is first unpacked to floats, which stay in the cache.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hotseat_kernels.cpu import unpack
from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface import Encoding, Quantized
from hotseat_kernels.reference import linear as reference_linear
from hotseat_kernels.reference import quantized as reference

# A tile multiplies up to this many inputs by rows of a block. Its sums fill 12 of AVX2's 16 registers.
_INPUTS, _ROWS, _LANES, _BLOCK = 4, 3, 8, 12
_LONGEST_STEP, _SHORTEST_RUN = 64, 16
# Inputs are widened in batches of at most this many, and this many numbers, since they go on the stack.
_BATCH, _BATCH_NUMBERS = 64, 2**18
_PARTS_PER_THREAD, _PREFETCH_BYTES = 2, 4096
# From so many inputs on, a block is unpacked first.
_MANY = 10
# From so many on, bfloat16 instructions make up for the reference's slow unpacking.
_OUTRUN_FROM = 128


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
        numbers = [by_group[(step * runs + run) // per_group if per_group else 0] for run in range(runs)]
        return Value.joined([step.code.full(0.0, self.lanes // runs).like(number) for number in numbers])


@functools.cache
def _plan(encoding: Encoding, width: int, group: int, dtype: torch.dtype) -> _Plan | None:
    unpacker, longest = unpack.unpacker(encoding), math.gcd(width, _LONGEST_STEP)
    run, places = math.gcd(longest, group), len(unpacker.factors)
    if run < _SHORTEST_RUN or not unpack.HAS_FLOAT16:
        return None
    step, integers = max(run, min(_LANES * places, longest)), encoding == "int4" and dtype != torch.float32
    return _Plan(encoding, group, step, run, min(step // places, _LANES), unpacker, integers)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    (count, width), (rows, groups) = x.shape, weight.scales.shape
    plan = _plan(weight.encoding, width, weight.group if groups > 1 else 0, x.dtype)
    outrun = count >= _OUTRUN_FROM and reference_linear.CPU_HAS_BFLOAT16 and x.dtype == torch.bfloat16
    if outrun or not plan or rows < _BLOCK or weight.column_groups is not None:
        return reference.quantized_linear(x, weight, bias)
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    out = x.new_empty(count, rows)
    batch = min(max(_BATCH_NUMBERS // width // _INPUTS, 1) * _INPUTS, _BATCH)
    _quantized(
        count * width * rows, x, weight.codes, weight.scales, weight.zeros, weight.row_scales, bias, out,
        count, width, rows, groups, batch, _PARTS_PER_THREAD * torch.get_num_threads(), plan=plan,
    )  # fmt: skip
    return out


@Kernel
def _quantized(
    code: Code,
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer | None,
    row_scales: Pointer | None,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    groups: Value,
    batch: Value,
    parts: Value,
    *,
    plan: _Plan,
) -> None:
    """A task is a batch of inputs with a part of the weights."""
    block, length = _Block(plan, codes, scales, zeros, width, groups), width // plan.step * plan.pitch
    wide, sums = code.scratch(batch * length), code.scratch(_INPUTS * _BLOCK)
    widened, blocks = Variable(code.integer(0)), (rows + _BLOCK - 1) // _BLOCK
    for task in code.tasks((count + batch - 1) // batch * parts):
        first, part = task // parts * batch, task % parts
        inputs = (count - first).at_most(batch)
        few, many = inputs < _MANY, code.integer(_MANY - 1) < inputs
        with code.when(widened.now < first + inputs):
            for i in code.range(0, inputs):
                source, tile = x + (first + i) * width, i // _INPUTS * _INPUTS
                held, target = (inputs - tile).at_most(_INPUTS), wide + tile * length
                with code.when(few):
                    _widen_for_codes(plan, source, target + i % _INPUTS * plan.pitch, width, held)
                with code.when(many):
                    _widen_for_floats(plan, source, target + i % _INPUTS * plan.lanes, width)
            widened.now = first + inputs
        for index in code.range(blocks * part // parts, blocks * (part + 1) // parts):
            # The last block may overlap the one before.
            row = (index * _BLOCK).at_most(rows - _BLOCK)
            block.move_to(row)
            with code.when(many):
                block.unpack()
            for at in code.range(0, inputs, _INPUTS):
                held = (inputs - at).at_most(_INPUTS)
                for size in range(1, _INPUTS + 1):
                    with code.when(held.equals(size)):
                        with code.when(few):
                            block.multiply_codes(wide + at * length, size, sums)
                        with code.when(many):
                            block.multiply_floats(wide + at * length, size, sums)
                for i in code.range(0, held):
                    result = (sums + i * _BLOCK).load(_BLOCK)
                    if row_scales:
                        result *= (row_scales + row).load(_BLOCK)
                    if bias:
                        result += (bias + row).load(_BLOCK)
                    (out + (first + at + i) * rows + row).store(result)


def _columns(plan: _Plan, x: Pointer) -> list[Value]:
    """Loads a step of one input in the order of the codes' vectors."""
    places = len(plan.unpacker.factors)
    span = plan.lanes * places
    return [(x + first).load(span).lanes(range(i, span, places)) for first, i in plan.vectors()]


def _widen_for_codes(plan: _Plan, x: Pointer, wide: Pointer, width: Value, held: Value) -> None:
    """Writes one of a tile's `held` inputs, which lie as [steps, held, pitch]."""
    for step in x.code.range(0, width // plan.step):
        target, columns = wide + step * held * plan.pitch, _columns(plan, x + step * plan.step)
        if plan.integers:
            vectors, whole, unit = unpack.to_int16(columns)
            (target + plan.step + plan.lanes).store(unit)
            # This also passes on a NaN, which no integer holds.
            columns = [rounded * unit + column * 0.0 for rounded, column in zip(whole, columns, strict=True)]
        else:
            vectors = [columns[at] * plan.unpacker.factors[i] for at, (_, i) in enumerate(plan.vectors())]
        for at, vector in enumerate(vectors):
            (target + at * plan.lanes).store(vector)
        (target + plan.step).store(sum(columns[1:], columns[0]) * -1.0)


def _widen_for_floats(plan: _Plan, x: Pointer, wide: Pointer, width: Value) -> None:
    """Writes one of a tile's inputs, which lie as [vectors, _INPUTS, lanes]."""
    for k in x.code.range(0, width, plan.step):
        for at, column in enumerate(_columns(plan, x + k)):
            (wide + (k + at * plan.lanes) * _INPUTS).store(column)


class _Block:
    """The rows that a thread works on. It owns their scales, zeros and weights as floats on the stack.

    Each product leaves its sums as [inputs, _BLOCK].
    """

    def __init__(
        self, plan: _Plan, codes: Pointer, scales: Pointer, zeros: Pointer | None, width: Value, groups: Value
    ) -> None:
        self._code, self._plan, self._width, self._groups = codes.code, plan, width, groups
        self._all_codes, self._all_scales, self._all_zeros = codes, scales, zeros
        self._scales, self._zeros = (codes.code.scratch(groups * _BLOCK) for _ in range(2))
        self._floats = codes.code.scratch(width * _BLOCK)
        self._top = Variable(codes.code.integer(0))

    def move_to(self, row: Value) -> None:
        self._top.now, count = row, self._groups * _BLOCK
        for at in self._code.range(0, count, _BLOCK):
            place = row * self._groups + at
            (self._all_scales + place + count).prefetch()
            (self._scales + at).store(unpack.scales(self._all_scales + place, _BLOCK))
            if zeros := self._all_zeros:
                (zeros + place + count).prefetch()
                signed = self._plan.encoding == "int8"
                (self._zeros + at).store(unpack.integers(zeros + place, _BLOCK, signed=signed))

    def multiply_codes(self, wide: Pointer, inputs: int, sums: Pointer) -> None:
        # Each sum takes two registers here, so more inputs leave room for fewer rows.
        code, plan, count = self._code, self._plan, max(_INPUTS - inputs, 1)
        for top in code.range(0, _BLOCK, count):
            rows = [self._row(top + row) for row in range(count)]
            totals = [[Variable(code.full(0.0, plan.lanes)) for _ in rows] for _ in range(inputs)]
            for step in code.range(0, self._width // plan.step):
                size = count * plan.step_bytes
                for line in range(0, size, 64):
                    (rows[0].codes + step * size + (_PREFETCH_BYTES + line)).prefetch()
                own = [wide + (step * inputs + i) * plan.pitch for i in range(inputs)]
                partial = _step(plan, own, rows, step)
                for r, row in enumerate(rows):
                    scale = plan.by_lane(row.scales, step)
                    for i in range(inputs):
                        totals[i][r].now += partial[i][r] * scale
            _store_sums(totals, sums + top, plan.unpacker.rest)

    def unpack(self) -> None:
        code, plan, unpacker = self._code, self._plan, self._plan.unpacker
        for index in code.range(0, _BLOCK):
            # The floats lie as [tiles, vectors, _ROWS, lanes].
            target = self._floats + index // _ROWS * _ROWS * self._width + index % _ROWS * plan.lanes
            row = self._row(index)
            for step in code.range(0, self._width // plan.step):
                codes, scale = row.codes + step * plan.step_bytes, plan.by_lane(row.scales, step)
                (codes + _PREFETCH_BYTES).prefetch()
                for at, (first, i) in enumerate(plan.vectors()):
                    value = unpacker.column(codes + first // unpacker.per_byte, plan.lanes, i)
                    value *= unpacker.factors[i] * unpacker.rest
                    value = value - plan.zero(row, step) if plan.has_zeros(row) else value
                    (target + (step * plan.step + at * plan.lanes) * _ROWS).store(value * scale)

    def multiply_floats(self, wide: Pointer, inputs: int, sums: Pointer) -> None:
        code, lanes = self._code, self._plan.lanes
        for top in code.range(0, _BLOCK, _ROWS):
            totals = [[Variable(code.full(0.0, lanes)) for _ in range(_ROWS)] for _ in range(inputs)]
            floats = self._floats + top * self._width
            for k in code.range(0, self._width, 2 * lanes):
                for at in (0, lanes):
                    weights = [
                        (floats + k * _ROWS + (at * _ROWS + r * lanes)).load(lanes) for r in range(_ROWS)
                    ]
                    for i, own in enumerate(totals):
                        numbers = (wide + k * _INPUTS + (at * _INPUTS + i * lanes)).load(lanes)
                        for total, weight in zip(own, weights, strict=True):
                            total.now += numbers * weight
                    code.forget_loads()
            _store_sums(totals, sums + top, 1.0)

    def _row(self, index: Value) -> _Row:
        codes = self._all_codes + (self._top.now + index) * (self._width // self._plan.unpacker.per_byte)
        at = index * self._groups
        return _Row(codes, self._scales + at, self._all_zeros and self._zeros + at)


def _step(plan: _Plan, inputs: list[Pointer], rows: list[_Row], step: Value) -> list[list[Value]]:
    """The products of one step before their scales, as [inputs][rows]."""
    lanes, unpacker, codes = plan.lanes, plan.unpacker, [row.codes + step * plan.step_bytes for row in rows]
    sums = [[step.code.full(-0.0, lanes)] * len(rows) for _ in inputs]
    if plan.has_zeros(rows[0]):
        sums = [[(x + plan.step).load(lanes) * plan.zero(row, step) for row in rows] for x in inputs]
    if plan.integers:
        for x, own in zip(inputs, sums, strict=True):
            for r, start in enumerate(codes):
                own[r] += unpack.int4_dot(start, x, lanes) * (x + plan.step + lanes).load(lanes)
        return sums
    for at, (first, i) in enumerate(plan.vectors()):
        weights = [unpacker.column(start + first // unpacker.per_byte, lanes, i) for start in codes]
        for x, own in zip(inputs, sums, strict=True):
            for r, weight in enumerate(weights):
                own[r] += (x + at * lanes).load(lanes) * weight
        if len(inputs) > 1 and i == len(unpacker.factors) - 1:
            step.code.forget_loads()
    return sums


def _store_sums(totals: list[list[Variable]], sums: Pointer, factor: float) -> None:
    for i, own in enumerate(totals):
        for row, total in enumerate(own):
            (sums + (i * _BLOCK + row)).store(total.now.sum() * factor)
