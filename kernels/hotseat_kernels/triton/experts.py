"""The experts' gated MLPs, as two grouped products and a sum. `grouping.py` gives the products their tiles.

The first product applies the gate to its results. The sum applies the shares, and adds a shared expert.
The rows of another rank's choices are neither written nor read.
"""

from functools import cache, partial

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Activation, Choices, ExpertBiases, SharedExpert
from hotseat_kernels.interface.linear import Matrix
from hotseat_kernels.triton import gate, quantized, tiles
from hotseat_kernels.triton.grouping import Groups, position, tile_of

_WIDTH = 1024


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    tokens: int,
    stop: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARING: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[choice] = weights[its expert] @ x[choice // SHARING]`, gated if there is an `ACTIVATION`."""
    tile, across = position(tl.cdiv(OUTER, COLUMNS))
    expert, choices = tile_of(tile, chosen, order, owners, tokens, EXPERTS, TOP_K, ROWS)
    if expert >= 0:
        rows = expert.to(tl.int64) * OUTER + gate.weight_rows(across, OUTER, COLUMNS, ACTIVATION)
        taken, depth = (choices >= 0)[:, None], tl.arange(0, DEPTH)
        left = x + (choices // SHARING).to(tl.int64)[:, None] * INNER + depth[None, :]
        right = weights + rows[None, :] * INNER + depth[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        # `stop` is `INNER`. As a constant, it lets ptxas unroll the loop until the largest tile spills.
        for first in range(0, stop, DEPTH):
            if INNER % DEPTH == 0:
                a, b = tl.load(left + first, taken, 0.0), tl.load(right + first)
            else:
                real = first + depth < INNER
                a = tl.load(left + first, taken & real[None, :], 0.0)
                b = tl.load(right + first, real[:, None], 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + rows).to(tl.float32)[None, :]
        gate.store_tile(out, total, choices, across, OUTER, ACTIVATION, ALPHA, LIMIT)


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


@triton.jit
def _combine(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor | None,
    shared_gate: tl.tensor | None,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real, total = columns < HIDDEN, tl.zeros([WIDTH], tl.float32)
    if shared is not None:
        total = tl.load(shared + token * HIDDEN + columns, real, 0.0).to(tl.float32)
    if shared_gate is not None:
        total *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
    for k in tl.static_range(TOP_K):
        choice = token * TOP_K + k
        expert = tl.load(chosen + choice)
        result = tl.load(results + choice * HIDDEN + columns, real & (expert >= 0) & (expert < EXPERTS), 0.0)
        total += tl.load(shares + choice) * result.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, real)


def experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    choices: Choices,
    activation: Activation,
    biases: ExpertBiases | None = None,
    shared: SharedExpert | None = None,
) -> Tensor:
    chosen, (held, hidden, _) = choices.experts, down.shape
    (tokens, top_k), count = chosen.shape, chosen.numel()
    # The two products share their groups, unless only one is quantized and so has other tiles.
    groups_of = cache(partial(Groups.of, chosen, held))

    def product(left: Tensor, weights: Matrix, bias: Tensor | None, gating: Activation | None) -> Tensor:
        (_, outer, inner), sharing = weights.shape, count // len(left)
        out = x.new_empty(count, outer // 2 if gating else outer)
        if isinstance(weights, Tensor):
            tile = tiles.experts(choices.per_expert, x.dtype)
            groups = groups_of(tile.rows)
            _grouped[(len(groups.owners) * triton.cdiv(outer, tile.columns),)](
                left, weights, bias, out, *groups, tokens, inner, held, top_k, sharing, outer, inner,
                *gate.constants(gating), tile.rows, tile.columns, tile.depth,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            return out
        if weights.order is not None:
            source, left = left, x.new_empty(count, inner)
            grid = count, triton.cdiv(inner, _WIDTH)
            _reorder[grid](source, left, chosen, weights.order, held, sharing, inner, _WIDTH)
        tile = tiles.quantized_experts(choices.per_expert, x.dtype, weights.column_groups is not None)
        quantized.launch(left, weights, bias, out, tile, groups_of(tile.rows), gating)
        return out

    first, second = biases or (None, None)
    results = product(product(x, gate_up, first, activation), down, second, None)
    out = x.new_empty(tokens, hidden)
    _combine[(tokens, triton.cdiv(hidden, _WIDTH))](
        results, chosen, choices.shares, *(shared or (None, None)), out, held, top_k, hidden, _WIDTH
    )
    return out
