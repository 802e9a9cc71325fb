"""Grouped expert products. Choices are sorted by expert, and a program takes a tile of one expert's choices.

The grid holds as many tiles as any routing can need, so nothing is read on the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation, ExpertBiases
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.gate import gate


@triton.jit
def _grouped(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    ALL: tl.constexpr,
    SHARING: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[choice] = weights[its expert] @ x[choice // SHARING]`. `starts` divides `order` by expert."""
    # Programs that read the same choices run together, and so share them in the cache.
    program, across = tl.program_id(0) // tl.cdiv(OUTER, COLUMNS), tl.program_id(0) % tl.cdiv(OUTER, COLUMNS)
    ids = tl.arange(0, ALL)
    counts = tl.load(starts + ids + 1, ids < EXPERTS, 0) - tl.load(starts + ids, ids < EXPERTS, 0)
    programs = tl.cdiv(counts.to(tl.int32), ROWS)
    before = tl.cumsum(programs, 0) <= program
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < EXPERTS:
        tile = program - tl.sum(tl.where(before, programs, 0), 0)
        places = tl.load(starts + expert) + tile * ROWS + tl.arange(0, ROWS)
        taken = places < tl.load(starts + expert + 1)
        choices = tl.load(order + places, taken, 0)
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


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: Activation,
    biases: ExpertBiases | None = None,
) -> Tensor:
    (tokens, top_k), count = chosen.shape, len(gate_up)
    ranked, order = chosen.flatten().sort()
    starts = torch.searchsorted(ranked, torch.arange(count + 1, device=x.device))
    tile, depth = tiles.experts(x.dtype), 128 // x.itemsize
    programs = len(order) // tile.rows + min(count, len(order))

    def product(left: Tensor, weights: Tensor, bias: Tensor | None, sharing: int) -> Tensor:
        _, outer, inner = weights.shape
        # Zeros stay where the expert is another rank's.
        out = x.new_zeros(len(order), outer)
        _grouped[(programs * triton.cdiv(outer, tile.columns),)](
            left, weights, bias, out, order, starts, count, triton.next_power_of_2(count), sharing, outer,
            inner, tile.rows, tile.columns, depth, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    first, second = biases or (None, None)
    results = product(gate(product(x, gate_up, first, top_k), activation), down, second, 1)
    return torch.bmm(shares.unsqueeze(1), results.view(tokens, top_k, -1)).squeeze(1)
