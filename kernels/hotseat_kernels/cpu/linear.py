"""The matrix product of bfloat16 weights, which are widened in registers and so read from memory once."""

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.reference import linear as reference_linear

# A tile multiplies this many inputs by this many rows of weights. Its sums fill 12 of AVX2's 16 registers.
_INPUTS, _ROWS, _LANES = 4, 3, 8
_STEP = 2 * _LANES
# This many rows of weights are multiplied by every tile of inputs while they are in the L1 cache.
_BLOCK = 12
# Inputs are widened in batches of at most this many, and this many numbers, since they go on the stack.
_BATCH, _BATCH_NUMBERS = 48, 2**18
_PARTS_PER_THREAD = 2


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (count, width), rows = x.shape, weight.shape[0]
    # Beyond one tile of inputs the product is bound by compute, and torch's bfloat16 instructions are faster.
    outrun = reference_linear.CPU_HAS_BFLOAT16 and count > _INPUTS
    if outrun or width % _STEP or rows < _BLOCK or not x.dtype == weight.dtype == torch.bfloat16:
        return reference_linear.linear(x, weight, bias)
    out = x.new_empty(count, rows)
    batch = min(max(_BATCH_NUMBERS // width // _INPUTS, 1) * _INPUTS, _BATCH)
    parts = _PARTS_PER_THREAD * torch.get_num_threads()
    _linear(count * width * rows, x.contiguous(), weight, bias, out, count, width, rows, batch, parts)
    return out


@Kernel
def _linear(
    code: Code,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    width: Value,
    rows: Value,
    batch: Value,
    parts: Value,
) -> None:
    """A task is a batch of inputs with a part of the weights."""
    wide, sums = code.scratch(batch * width), code.scratch(_INPUTS * _BLOCK)
    widened, blocks = Variable(code.integer(0)), (rows + _BLOCK - 1) // _BLOCK
    for task in code.tasks((count + batch - 1) // batch * parts):
        first, part = task // parts * batch, task % parts
        inputs = (count - first).at_most(batch)
        with code.when(widened.now < first + inputs):
            _widen(code, x + first * width, wide, inputs, width)
            widened.now = first + inputs
        tiles = (inputs + _INPUTS - 1) // _INPUTS
        # Weights are prefetched at the pace at which they are used, and no earlier than necessary.
        lead = (tiles * _ROWS).at_most(_BLOCK) * width
        pace = (tiles + (_ROWS * _STEP - 1)) // tiles
        for block in code.range(blocks * part // parts, blocks * (part + 1) // parts):
            # The last block may overlap the one before.
            row = (block * _BLOCK).at_most(rows - _BLOCK)
            own, ahead = weight + row * width, Variable(lead)
            for at in code.range(0, inputs, _INPUTS):
                held = (inputs - at).at_most(_INPUTS)
                for size in range(1, _INPUTS + 1):
                    with code.when(held.equals(size)):
                        _tiles(code, wide + at * width, own, sums, width, ahead, pace, size)
                for i in code.range(0, held):
                    result = (sums + i * _BLOCK).load(_BLOCK)
                    if bias is not None:
                        result += (bias + row).load(_BLOCK)
                    (out + (first + at + i) * rows + row).store(result)


def _widen(code: Code, x: Pointer, wide: Pointer, inputs: Value, width: Value) -> None:
    """Converts the inputs to float32, in the order that tiles read: [tiles, steps, inputs, parity, lanes]."""
    for i in code.range(0, inputs):
        source, target = x + i * width, wide + i // _INPUTS * _INPUTS * width + i % _INPUTS * _STEP
        for k in code.range(0, width, _STEP):
            for odd in (False, True):
                (target + k * _INPUTS + odd * _LANES).store((source + k).load_alternate(_LANES, odd))


def _tiles(
    code: Code,
    wide: Pointer,
    block: Pointer,
    sums: Pointer,
    width: Value,
    ahead: Variable,
    pace: Value,
    inputs: int,
) -> None:
    """Leaves the products of a tile of inputs with a block of weights in `sums`, as [inputs, _BLOCK]."""
    for first in code.range(0, _BLOCK, _ROWS):
        rows = [block + (first + row) * width for row in range(_ROWS)]
        tile = [[Variable(code.full(0.0, _LANES)) for _ in rows] for _ in range(inputs)]
        for k in code.range(0, width, _STEP):
            for offset in (0, _ROWS * _STEP // 2):
                (block + ahead.now + offset).prefetch()
            ahead.now += pace
            for odd in (False, True):
                weights = [(row + k).load_alternate(_LANES, odd) for row in rows]
                for i, totals in enumerate(tile):
                    numbers = (wide + k * _INPUTS + (i * _STEP + odd * _LANES)).load(_LANES)
                    for total, weight in zip(totals, weights, strict=True):
                        total.now += numbers * weight
                code.forget_loads()
        for i, totals in enumerate(tile):
            for row, total in enumerate(totals):
                (sums + first + (i * _BLOCK + row)).store(total.now.sum())
