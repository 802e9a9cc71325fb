"""The product with a quantized matrix, or with a stack of experts' matrices.

The weights are the left operand, which the matrix instructions take from registers. With few tokens there are
too few tiles to keep the memory busy, so the inputs are split among programs too. The last of them to
finish adds the parts in a fixed order, since atomic sums would differ from run to run.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Activation
from hotseat_kernels.interface.linear import Quantized
from hotseat_kernels.triton import gate, tiles, unpack
from hotseat_kernels.triton.grouping import Groups, position, tile_of

# A split product aims at this many programs, and gives each at least this many inputs. Large tiles get fewer
# programs, with this many rows in all, so the parts take at most 8Mi.
_PROGRAMS, _LEAST_SPAN, _ALL_ROWS = 512, 512, 16384
# Limits by a tile's rows and warps. Left to itself, ptxas holds the first to 128 and spills, and gives the
# second a few more than let two programs share a multiprocessor.
_REGISTERS = {(32, 4): 168, (128, 8): 128}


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


@triton.jit
def _arrives_last(arrivals: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True for the last of the programs that share this count. It then sees all that the others stored."""
    # One thread counts for the program, so the barrier puts the other threads' stores before its release.
    tl.debug_barrier()
    last = tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(arrivals, 0, last)
    return last


@triton.jit
def _add_parts(
    parts: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    across: tl.tensor,
    tokens: int,
    outer: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums one tile. It takes 32 rows at a time, so as to need no more registers than the product."""
    AT_ONCE: tl.constexpr = min(ROWS, 32)
    columns = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for first in range(tile * ROWS, tl.minimum(tile * ROWS + ROWS, tokens), AT_ONCE):
        rows = first + tl.arange(0, AT_ONCE)[:, None]
        places, real = rows * outer + columns, (rows < tokens) & (columns < outer)
        total = tl.zeros([AT_ONCE, COLUMNS], tl.float32)
        for split in range(tl.num_programs(1)):
            total += tl.load(parts + split * tokens * outer + places, real, 0.0, cache_modifier=".cg")
        tl.store(out + places, total, real)


@triton.jit(do_not_specialize=["tokens"])
def _quantized(
    x: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor | None,
    arrivals: tl.tensor | None,
    bias: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    row_scales: tl.tensor | None,
    column_groups: tl.tensor | None,
    chosen: tl.tensor | None,
    order: tl.tensor | None,
    owners: tl.tensor | None,
    tokens: int,
    outer: int,
    span: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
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
    tile, across = position(tl.cdiv(outer, COLUMNS))
    if chosen is None:
        expert, choices = tl.zeros([], tl.int32), tile * ROWS + tl.arange(0, ROWS)
        choices = tl.where(choices < tokens, choices, -1)
    else:
        expert, choices = tile_of(tile, chosen, order, owners, tokens, EXPERTS, TOP_K, ROWS)
    if expert >= 0:
        rows = expert.to(tl.int64) * outer + gate.weight_rows(across, outer, COLUMNS, ACTIVATION)
        taken, sources = (choices >= 0)[None, :], x + (choices // SHARING).to(tl.int64)[None, :] * INNER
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
            real = taken if WHOLE else taken & (depth < INNER)[:, None]
            inputs = tl.load(sources + depth[:, None], real, 0.0)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        if GROUPS == 1:
            total *= unpack.scales(tl.load(scales + rows), E4M3)[:, None] / UNIT
        if row_scales is not None:
            total *= tl.load(row_scales + rows)[:, None]
        if bias is not None:
            total += tl.where(start == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
        if parts is None or tl.num_programs(1) == 1:
            gate.store_tile(out, total.T, choices, across, outer, ACTIVATION, ALPHA, LIMIT)
        else:
            part = parts + tl.program_id(1) * tokens * outer
            gate.store_tile(part, total.T, choices, across, outer, None, ALPHA, LIMIT)
            if _arrives_last(arrivals + tl.program_id(0), tl.num_programs(1)):
                _add_parts(parts, out, tile, across, tokens, outer, ROWS, COLUMNS)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """How many programs have finished each tile of a split product. All are zero between two products.

    A worker has one stream, so its products never overlap, and all can share these.
    """
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    tokens, (outer, inner) = len(x), weight.shape
    out = x.new_empty(tokens, outer)
    if not tokens:
        return out
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    tile = tiles.quantized(tokens, x.dtype, weight.column_groups is not None)
    programs = triton.cdiv(tokens, tile.rows) * triton.cdiv(outer, tile.columns)
    wanted = min(_PROGRAMS, _ALL_ROWS // tile.rows) // programs
    splits, steps = max(min(wanted, inner // _LEAST_SPAN), 1), triton.cdiv(inner, tile.depth)
    # A part is a whole number of steps, so fewer parts may do.
    splits = triton.cdiv(steps, triton.cdiv(steps, splits))
    # An unsplit product gets parts too, so that both run one compiled kernel.
    parts = x.new_empty((splits, tokens, outer) if splits > 1 else (1,), dtype=torch.float32)
    launch(x, weight, bias, out, tile, parts=parts)
    return out


def launch(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor,
    tile: tiles.Tiles,
    grouped: Groups | None = None,
    activation: Activation | None = None,
    parts: Tensor | None = None,
) -> None:
    """Writes the product to `out`, through any `parts`. The columns of `x` are in the weight's order.

    A stack of experts takes the `grouped` choices, and gates its results if there is an `activation`.
    """
    outer, inner = weight.shape[-2:]
    groups, e4m3 = weight.scales.shape[-1], weight.scales.dtype == torch.float8_e4m3fn
    gathers, splits = weight.column_groups is not None, 1 if parts is None else len(parts)
    run = tile.depth if groups == 1 else 1 if gathers else math.gcd(weight.group, tile.depth)
    if grouped:
        programs, experts, (tokens, top_k) = len(grouped.owners), weight.shape[0], grouped.chosen.shape
    else:
        programs, experts, tokens, top_k = triton.cdiv(len(x), tile.rows), 1, len(x), 1
    # Triton refuses even a pointer to fp8 before sm_89.
    codes, scales = weight.codes.view(torch.uint8), weight.scales.view(torch.uint8) if e4m3 else weight.scales
    _quantized[(programs * triton.cdiv(outer, tile.columns), splits)](
        x, out, parts, None if parts is None else _arrivals(x.device), bias,
        codes, scales, weight.zeros, weight.row_scales, weight.column_groups,
        *(grouped or (None, None, None)), tokens, outer, triton.cdiv(inner, splits * tile.depth) * tile.depth,
        experts, top_k, tokens * top_k // len(x), *gate.constants(activation),
        weight.encoding, e4m3, inner, weight.group, groups, run, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=_REGISTERS.get((tile.rows, tile.warps)),
    )  # fmt: skip
