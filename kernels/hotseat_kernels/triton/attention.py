"""Paged attention with grouped heads: one kernel for prefills, and a split-KV pair for decodes.

Both run the loop of `softmax.py`. Whatever changes from step to step is read from a tensor or marked
`do_not_specialize`, so a model compiles each kernel once. The prefill has one more variant for images' spans.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from hotseat_kernels.interface import Paging
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.kv_numbers import launchable
from hotseat_kernels.triton.softmax import LOG2_E, nothing_yet, scan

# Decodes are split along their keys until there are about this many programs, a few for each SM.
_PROGRAMS = 512
# Even a large batch is split, or its longest sequence would be left running on its own.
_LEAST_SPLITS, _MOST_SPLITS = 4, 32


@triton.jit(do_not_specialize=["decodes"])
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    last_seen: tl.tensor,
    decodes: tl.int32,
    scale: tl.float32,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one head and one tile of a sequence's queries. The slowest, last tiles go first."""
    head, sequence = tl.program_id(0), decodes + tl.program_id(2)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    first_token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    if first < count:
        length = tl.load(lengths + sequence).to(tl.int32)
        own = first + tl.arange(0, QUERIES)[:, None]
        dims = tl.arange(0, WIDTH)[None, :]
        at = ((first_token + own) * KV_HEADS * GROUP + head) * DIM + dims
        real = (own < count) & (dims < DIM)
        q, past = tl.load(queries + at, real, 0.0), length - count + first
        keys, values = keys + head // GROUP * DIM, values + head // GROUP * DIM
        position, table = (
            tl.minimum(length - count + own, length - 1),
            tables + tl.load(table_starts + sequence),
        )
        last, stop = position, tl.minimum(past + QUERIES, length)
        if last_seen is not None:
            last = tl.load(last_seen + first_token + tl.minimum(own, count - 1)).to(tl.int32)
            stop = tl.load(last_seen + first_token + tl.minimum(first + QUERIES, count) - 1).to(tl.int32) + 1
        # Masks are needed from here on. Without a window, all the queries see all that lies before.
        # With one, nothing before it may be read, since those blocks have been freed.
        edge = tl.maximum(past + 1 - WINDOW, 0) if WINDOW else past // KEYS * KEYS
        so_far = nothing_yet(q)
        if kv_scales is not None:
            scale *= tl.load(kv_scales + head // GROUP)
        if not WINDOW:
            so_far = scan(
                so_far, q, position, last, keys, values, table, 0, edge, scale,
                CAP, 0, KV_HEADS * DIM, DIM, BLOCK_SIZE, BLOCK_STRIDE, KEYS, False,
            )  # fmt: skip
        weighted, top, mass = scan(
            so_far, q, position, last, keys, values, table, edge, stop, scale,
            CAP, WINDOW, KV_HEADS * DIM, DIM, BLOCK_SIZE, BLOCK_STRIDE, KEYS, True,
        )  # fmt: skip
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head) * LOG2_E - top)
        if kv_scales is not None:
            mass /= tl.load(kv_scales + KV_HEADS + head // GROUP)
        tl.store(out + at, weighted / mass[:, None], real)


@triton.jit
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tensor,
    lengths: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    scale: tl.float32,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one sequence, KV head and split. A group's heads are the rows of one product."""
    sequence, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence).to(tl.int32)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    span = tl.cdiv(length - oldest, splits * KEYS) * KEYS
    stop = tl.minimum(oldest + (split + 1) * span, length)
    members = tl.arange(0, MEMBERS)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + members
    dims = tl.arange(0, WIDTH)[None, :]
    real = (members[:, None] < GROUP) & (dims < DIM)
    q = tl.load(queries + heads[:, None] * DIM + dims, real, 0.0)
    if kv_scales is not None:
        scale *= tl.load(kv_scales + kv_head)
    weighted, top, mass = scan(
        nothing_yet(q), q, stop - 1, stop - 1, keys + kv_head * DIM, values + kv_head * DIM,
        tables + tl.load(table_starts + sequence), oldest + split * span, stop, scale,
        CAP, 0, KV_HEADS * DIM, DIM, BLOCK_SIZE, BLOCK_STRIDE, KEYS, True,
    )  # fmt: skip
    # A split past the sequence's end has no mass and the lowest top, and so stores zeros that weigh nothing.
    mass = tl.where(mass == 0, 1.0, mass)
    if kv_scales is not None:
        weighted *= tl.load(kv_scales + KV_HEADS + kv_head)
    parts = heads * splits + split
    tl.store(partials + parts[:, None] * DIM + dims, weighted / mass[:, None], real)
    tl.store(sizes + parts, top + tl.log2(mass), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor,
    sizes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes one head of one sequence, and averages its splits with the weights 2 ** size."""
    head = tl.program_id(0).to(tl.int64)
    dims, split = tl.arange(0, WIDTH), tl.arange(0, SPLITS)
    parts, used = head * splits + split, split < splits
    size = tl.load(sizes + parts, used, float("-inf"))
    top = tl.max(size, 0)
    weights = tl.exp2(size - top)
    mass = tl.sum(weights, 0)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head % HEADS) * LOG2_E - top)
    partial = tl.load(
        partials + parts[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM)[None, :], 0.0
    )
    tl.store(out + head * DIM + dims, tl.sum(partial * weights[:, None], 0) / mass, dims < DIM)


class Attention:
    def __init__(self, paging: Paging) -> None:
        self._paging = paging

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        cap: float,
        sinks: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        paging, out = self._paging, torch.empty_like(queries)
        (_, heads, dim), kv_heads = queries.shape, keys.shape[1]
        decodes, prefills = paging.decodes, len(paging.lengths) - paging.decodes
        cache, fp8 = (launchable(keys), launchable(values), kv_scales), keys.dtype == torch.float8_e4m3fn
        group, width = heads // kv_heads, tiles.padded(dim)
        shape = (
            cap * LOG2_E.value,
            paging.window,
            kv_heads,
            group,
            dim,
            width,
            paging.block_size,
            paging.block_stride,
        )
        scale *= LOG2_E.value
        if decodes:
            tile = tiles.decode(width, queries.dtype)
            splits = min(max(triton.cdiv(_PROGRAMS, decodes * kv_heads), _LEAST_SPLITS), _MOST_SPLITS)
            partials = queries.new_empty(decodes, heads, splits, dim, dtype=torch.float32)
            sizes = queries.new_empty(decodes, heads, splits, dtype=torch.float32)
            where = (paging.lengths, paging.table_starts, paging.tables)
            # For sm_100, ptxas spills float32 and wide heads in fp8, unless it may use all registers.
            spills = queries.dtype == torch.float32 or (fp8 and width == 256 and cuda_capability_geq(10))
            registers = 255 if spills else None
            _decode[(decodes, kv_heads, splits)](
                queries, *cache, partials, sizes, *where, scale, *shape,
                max(tiles.padded(group), tile.rows), tile.columns,
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
            )  # fmt: skip
            _merge[(decodes * heads,)](partials, sizes, sinks, out, splits, heads, dim, width, _MOST_SPLITS)
        if prefills:
            # ptxas spills narrow heads unless it may use all registers, and the widest heads if it may.
            tile, registers = tiles.prefill(width, queries.dtype), 255 if width <= 256 else None
            if fp8 and tile.rows * width > 2**14:
                # The largest tile leaves registers to widen only this many keys.
                tile = tile._replace(columns=16)
            _prefill[(heads, triton.cdiv(paging.longest_query, tile.rows), prefills)](
                queries, *cache, sinks, out, paging.lengths, paging.query_starts, paging.table_starts,
                paging.tables, paging.last_seen, decodes, scale, *shape, tile.rows, tile.columns,
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers,
            )  # fmt: skip
        return out
