"""The product with a quantized matrix, or with a stack of experts' matrices.

The weights are the left operand, which the matrix instructions take from registers. With few tokens there are
too few tiles to keep the memory busy, so the inputs are split among programs too. A second kernel adds the
parts in a fixed order, since atomic sums would differ from run to run.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Quantized
from hotseat_kernels.triton import tiles, unpack
from hotseat_kernels.triton.routing import Routing, tile_of

# A split product aims at this many warps, and gives each program at least this many inputs. Its parts then
# take at most 32Mi.
_WARPS, _LEAST_SPAN = 2048, 512
_WIDTH = 1024


@triton.jit
def _spread(by_run: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Repeats each number of [rows, runs] for all the columns of its run."""
    ROWS: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    if RUNS == 1 or RUNS == DEPTH:
        spread = by_run
    else:
        spread = tl.broadcast_to(by_run[:, :, None], ROWS, RUNS, DEPTH // RUNS).reshape(ROWS, DEPTH)
    return spread


@triton.jit(do_not_specialize=["tokens"])
def _quantized(
    x: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor | None,
    bias: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    column_groups: tl.tensor | None,
    order: tl.tensor | None,
    starts: tl.tensor | None,
    tokens: int,
    outer: int,
    span: int,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    ENCODING: tl.constexpr,
    E4M3: tl.constexpr,
    INNER: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes `ROWS` tokens, `COLUMNS` outputs and `span` inputs. `RUN` inputs share a scale."""
    TYPE: tl.constexpr = x.dtype.element_ty
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16
    PER_BYTE: tl.constexpr = 2 if ENCODING == "int4" or ENCODING == "fp4" else 1
    UNIT: tl.constexpr = unpack.unit(ENCODING, HALF)
    WHOLE: tl.constexpr = INNER % DEPTH == 0
    program, across = tl.program_id(0) // tl.cdiv(outer, COLUMNS), tl.program_id(0) % tl.cdiv(outer, COLUMNS)
    if starts is None:
        expert = tl.zeros([], tl.int32)
        choices = (program * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        taken = choices < tokens
    else:
        expert, choices, taken = tile_of(program, order, starts, EXPERTS, ROWS)
    if expert < EXPERTS:
        columns = across * COLUMNS + tl.arange(0, COLUMNS)
        # Outputs past the end read the last row again, so that the loop needs no mask for them.
        rows = expert.to(tl.int64) * outer + tl.minimum(columns, outer - 1)
        start = tl.program_id(1) * span
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
        for step in range(start // DEPTH, tl.cdiv(tl.minimum(start + span, INNER), DEPTH)):
            depth = step * DEPTH + tl.arange(0, DEPTH)
            packed = step * (DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)
            at = codes + rows[:, None] * (INNER // PER_BYTE) + packed[None, :]
            stored = tl.load(at) if WHOLE else tl.load(at, (packed < INNER // PER_BYTE)[None, :], 0)
            weights = unpack.values(stored, ENCODING, HALF).to(TYPE)
            runs = step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN
            if not WHOLE:
                runs = tl.minimum(runs, INNER - 1)
            groups = (
                runs // GROUP if column_groups is None else tl.load(column_groups + expert * INNER + runs)
            )
            own = rows[:, None] * GROUPS + groups[None, :]
            if zeros is not None:
                weights += _spread((tl.load(zeros + own).to(tl.float32) * -UNIT).to(TYPE), DEPTH)
            elif ENCODING == "int4":
                weights -= tl.full([], 8 * UNIT, TYPE)
            if GROUPS > 1:
                weights *= _spread((unpack.scales(tl.load(scales + own), E4M3) / UNIT).to(TYPE), DEPTH)
            real = taken[None, :] if WHOLE else taken[None, :] & (depth < INNER)[:, None]
            inputs = tl.load(x + (choices // SHARING)[None, :] * INNER + depth[:, None], real, 0.0)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        if GROUPS == 1:
            total *= unpack.scales(tl.load(scales + rows), E4M3)[:, None] / UNIT
        if row_scales is not None:
            total *= tl.load(row_scales + rows)[:, None]
        if bias is not None:
            total += tl.where(start == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
        places = (tl.program_id(1) * tokens + choices)[None, :] * outer + columns[:, None]
        wanted = taken[None, :] & (columns < outer)[:, None]
        if parts is None or tl.num_programs(1) == 1:
            tl.store(out + places, total, wanted)
        else:
            tl.store(parts + places, total, wanted)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _add_splits(
    parts: tl.tensor, out: tl.tensor, tokens: int, splits: int, outer: int, WIDTH: tl.constexpr
) -> None:
    token, columns = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for split in range(splits):
        total += tl.load(parts + (split * tokens + token) * outer + columns, columns < outer, 0.0)
    tl.store(out + token * outer + columns, total, columns < outer)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    tokens, (outer, inner) = len(x), weight.shape
    out = x.new_empty(tokens, outer)
    if not tokens:
        return out
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    tile = tiles.quantized(tokens, x.dtype, weight.column_groups is not None)
    warps = triton.cdiv(tokens, tile.rows) * triton.cdiv(outer, tile.columns) * tile.warps
    splits = max(min(_WARPS // warps, inner // _LEAST_SPAN), 1)
    # An unsplit product gets parts too, so that both run one compiled kernel.
    parts = x.new_empty((splits, tokens, outer) if splits > 1 else (1,), dtype=torch.float32)
    launch(x, weight, bias, out, tile, parts=parts)
    if splits > 1:
        _add_splits[(tokens, triton.cdiv(outer, _WIDTH))](parts, out, tokens, splits, outer, _WIDTH)
    return out


def launch(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor,
    tile: tiles.Tiles,
    routing: Routing | None = None,
    parts: Tensor | None = None,
) -> None:
    """Writes the product to `out`, or to several `parts`. The columns of `x` are in the weight's order."""
    outer, inner = weight.shape[-2:]
    groups, e4m3 = weight.scales.shape[-1], weight.scales.dtype == torch.float8_e4m3fn
    gathers, splits = weight.column_groups is not None, 1 if parts is None else len(parts)
    depth = tiles.quantized_depth(tile, x.dtype, gathers)
    run = depth if groups == 1 else 1 if gathers else math.gcd(weight.group, depth)
    programs = routing.programs(tile.rows) if routing else triton.cdiv(len(x), tile.rows)
    routed, sharing = routing or (None, None), len(routing.order) // len(x) if routing else 1
    # Triton refuses even a pointer to fp8 before sm_89.
    codes, scales = weight.codes.view(torch.uint8), weight.scales.view(torch.uint8) if e4m3 else weight.scales
    _quantized[(programs * triton.cdiv(outer, tile.columns), splits)](
        x, out, parts, bias, codes, scales, weight.zeros, weight.row_scales, weight.column_groups, *routed,
        len(x), outer, triton.cdiv(inner, splits * depth) * depth,
        weight.shape[0] if routing else 1, sharing, weight.encoding, e4m3, inner, weight.group, groups, run,
        tile.rows, tile.columns, depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
