"""Grouped expert products. Choices are sorted by expert, and a program takes a tile of one expert's choices.

The grid holds as many tiles as any routing can need, so nothing is read on the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation, ExpertBiases, Matrix
from hotseat_kernels.triton import quantized, tiles
from hotseat_kernels.triton.gate import gate
from hotseat_kernels.triton.routing import Routing, tile_of

_WIDTH = 1024


@triton.jit
def _grouped(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[choice] = weights[its expert] @ x[choice // SHARING]`."""
    # Programs that read the same choices run together, and so share them in the cache.
    program, across = tl.program_id(0) // tl.cdiv(OUTER, COLUMNS), tl.program_id(0) % tl.cdiv(OUTER, COLUMNS)
    expert, choices, taken = tile_of(program, order, starts, EXPERTS, ROWS)
    if expert < EXPERTS:
        columns = across * COLUMNS + tl.arange(0, COLUMNS)
        depth = tl.arange(0, DEPTH)
        left = x + (choices // SHARING)[:, None] * INNER + depth[None, :]
        right = weights + (expert.to(tl.int64) * OUTER + columns)[None, :] * INNER + depth[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INNER, DEPTH):
            a = tl.load(left + first, taken[:, None] & (first + depth < INNER)[None, :], 0.0)
            b = tl.load(right + first, (columns < OUTER)[None, :] & (first + depth < INNER)[:, None], 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + expert * OUTER + columns, columns < OUTER, 0.0).to(tl.float32)[None, :]
        at = choices[:, None] * OUTER + columns[None, :]
        tl.store(out + at, total, taken[:, None] & (columns < OUTER)[None, :])


@triton.jit
def _reorder(
    x: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    orders: tl.tensor,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copies each choice's input, in the order in which its expert's columns are stored."""
    choice, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    expert = tl.load(chosen + choice)
    real = (columns < INNER) & (expert >= 0) & (expert < EXPERTS)
    sources = tl.load(orders + expert * INNER + columns, real, 0)
    tl.store(out + choice * INNER + columns, tl.load(x + choice // SHARING * INNER + sources, real), real)


def experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    shares: Tensor,
    activation: Activation,
    biases: ExpertBiases | None = None,
) -> Tensor:
    (tokens, top_k), choices = chosen.shape, chosen.flatten()
    routing = Routing.of(choices, gate_up.shape[0])

    def product(left: Tensor, weights: Matrix, bias: Tensor | None) -> Tensor:
        (count, outer, inner), sharing = weights.shape, len(choices) // len(left)
        # Zeros stay where the expert is another rank's.
        out = x.new_zeros(len(choices), outer)
        if isinstance(weights, Tensor):
            tile = tiles.experts(x.dtype)
            _grouped[(routing.programs(tile.rows) * triton.cdiv(outer, tile.columns),)](
                left, weights, bias, out, *routing, count, sharing, outer, inner,
                tile.rows, tile.columns, 128 // x.itemsize, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            return out
        if weights.order is not None:
            source, left = left, x.new_empty(len(choices), inner)
            grid = len(choices), triton.cdiv(inner, _WIDTH)
            _reorder[grid](source, left, choices, weights.order, count, sharing, inner, _WIDTH)
        tile = tiles.quantized_experts(tokens, x.dtype, weights.column_groups is not None)
        quantized.launch(left, weights, bias, out, tile, routing)
        return out

    first, second = biases or (None, None)
    results = product(gate(product(x, gate_up, first), activation), down, second)
    return torch.bmm(shares.unsqueeze(1), results.view(tokens, top_k, -1)).squeeze(1)
