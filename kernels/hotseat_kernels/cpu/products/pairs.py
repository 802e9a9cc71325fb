"""The product of `dots.py` with AVX-512's bfloat16 instruction, which takes a pair of numbers in each lane.

Nothing is widened, and on AMD's cores it does the work of two float32 ones. It takes subnormals for zero.
"""

import torch
from llvmlite import ir
from torch import Tensor

from hotseat_kernels.cpu.host import HAS_BFLOAT16, LANES
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.products import dots
from hotseat_kernels.cpu.products.parts import count_parts

# The numbers in a vector, which is a cache line too.
STEP = 2 * LANES


class _Bfloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks this type."""

    def _to_string(self) -> str:
        return "bfloat"


_NUMBERS = ir.VectorType(_Bfloat(), STEP)


def can_read(weight: Tensor) -> bool:
    rows, width = weight.shape
    return HAS_BFLOAT16 and weight.dtype == torch.bfloat16 and rows >= dots.BLOCK and not width % STEP


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (count, width), rows = x.shape, weight.shape[0]
    out = x.new_empty(count, rows)
    _pairs(count * width * rows, x.contiguous(), weight, bias, out, count, width, rows, count_parts())
    return out


@Kernel
def _pairs(
    code: Code,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    parts: Value,
) -> None:
    dots.product(_Pairs(weight, width), x, bias, out, count, width, rows, parts)


class _Pairs:
    """A `dots.Matrix` of bfloat16. A tile lies as [steps, inputs, STEP], with two numbers in each float."""

    inputs = 6

    def __init__(self, weight: Pointer, width: Value) -> None:
        self._code, self._weight, self._width, self.length = weight.code, weight, width, width // 2
        self._ahead = Variable(weight.code.integer(0))

    def widen(self, x: Pointer, tile: Pointer, index: Value, held: Value) -> None:
        for k in self._code.range(0, self.length, LANES):
            (tile + k * held + index * LANES).store((x + k * 2).load_pairs(LANES))

    def begin(self, block: dots.Block) -> None:
        self._ahead.now = (block.top + block.step) * self._width

    def multiply(self, block: dots.Block, tile: Pointer, inputs: int, sums: Pointer) -> None:
        code, pace = self._code, block.pace(QUAD * STEP)
        for first in code.range(0, dots.BLOCK, QUAD):
            rows = [self._weight + block.row(first + row) * self._width for row in range(QUAD)]
            totals = [[Variable(code.full(0.0, LANES)) for _ in rows] for _ in range(inputs)]
            for k in code.range(0, self.length, LANES, hot=True):
                for line in range(0, QUAD * STEP, STEP):
                    (self._weight + self._ahead.now + line).prefetch()
                self._ahead.now += pace
                weights = [(row + k * 2).read(_NUMBERS) for row in rows]
                for i, own in enumerate(totals):
                    numbers = (tile + k * inputs + i * LANES).read(_NUMBERS)
                    for total, weight in zip(own, weights, strict=True):
                        total.now = _add_products(total.now, numbers, weight)
            dots.store_sums(totals, sums + first)

    def scaled(self, sums: Value, row: Value, count: int) -> Value:
        return sums


def _add_products(total: Value, one: ir.Value, other: ir.Value) -> Value:
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Value(total.code, total.code.call(name, total.value.type, total.value, one, other))
