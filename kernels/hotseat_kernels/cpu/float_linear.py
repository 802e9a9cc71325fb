"""The matrix product of float32 or float16 weights, for more than a few tokens.

Weights are packed as they are needed, so a wake has nothing more to do.
"""

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.panels import LANES, ROWS, SQUARE, multiply, pack
from hotseat_kernels.reference import linear as reference_linear

# The tile is shaped for AVX2. With other vectors, torch's own product serves.
CPU_IS_AVX2: bool = torch.backends.cpu.get_cpu_capability() == "AVX2"
# A smaller matrix does not repay the compiling.
_LEAST_WEIGHTS = 2**16
# A block of panels has at most this many numbers, so that it stays in the L2 cache.
_BLOCK_NUMBERS = 3 * 2**14
_RUN = 8 * ROWS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (count, width), outputs = x.shape, len(weight)
    panels = _BLOCK_NUMBERS // (width * LANES)
    fits = panels and not width % SQUARE and not outputs % LANES
    if not (CPU_IS_AVX2 and fits and count >= ROWS and weight.numel() >= _LEAST_WEIGHTS):
        return reference_linear.linear(x, weight, bias)
    out, block, threads = x.new_empty(count, outputs), panels * LANES, torch.get_num_threads()
    _linear(
        count * width * outputs,
        x.float().contiguous(),
        weight,
        bias,
        out,
        count,
        outputs,
        block,
        threads,
        width=width,
    )
    return out


@Kernel
def _linear(
    code: Code,
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Value,
    outputs: Value,
    block: Value,
    threads: Value,
    *,
    width: int,
) -> None:
    """A task is a block of outputs, which its thread packs.

    The threads share the last few blocks, a run of tokens at a time, so that they all end together.
    """
    panels, packed = code.scratch(block * width), Variable(code.integer(-1))
    blocks, runs = (outputs + block - 1) // block, (count + (_RUN - 1)) // _RUN
    whole = (blocks - threads).at_least(0)
    for task in code.tasks(whole + (blocks - whole) * runs):
        shared = (task - whole).at_least(0)
        first, run = (task.at_most(whole) + shared // runs) * block, shared % runs * _RUN
        stop = (run + _RUN).at_most(count).unless(task < whole, count)
        columns = (outputs - first).at_most(block)
        with code.when(packed.now < first):
            for column in code.range(0, columns, LANES):
                own = weight + (first + column) * width
                pack(
                    code,
                    [own + row * width for row in range(LANES)],
                    panels + column * width,
                    width,
                    own + LANES * width,
                )
            packed.now = first
        for at in code.range(run, stop, ROWS):
            # The last tile may overlap the one before.
            token = at.at_most(count - ROWS)
            rows = [x + token * width + row * width for row in range(ROWS)]
            for column in code.range(0, columns, LANES):
                start = code.full(0.0, LANES) if bias is None else (bias + first + column).load(LANES)
                targets = [out + (token + row) * outputs + first + column for row in range(ROWS)]
                for target in targets:
                    target.prefetch()
                sums = multiply(code, [start] * ROWS, rows, panels + column * width, width, unroll=4)
                for target, total in zip(targets, sums, strict=True):
                    target.store(total)
