"""Paged attention with grouped heads: one kernel for prefills, and one for decodes with their drafts.

Both run the loop of `softmax.py`, and `splits.py` divides the decodes' keys. A grid follows only the numbers
of tokens and sequences, so a CUDA graph can hold it. Whatever changes from step to step is read from a tensor
or marked `do_not_specialize`, so a model compiles each kernel once, and the prefill once more for images.
"""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.attention import Paging
from hotseat_kernels.triton import splits, tiles
from hotseat_kernels.triton.kv_numbers import launchable
from hotseat_kernels.triton.softmax import LOG2_E, nothing_yet, scan
from hotseat_kernels.triton.splits import SPLIT_FIELDS

# A program looks for its tile among this many prefills at a time.
_PREFILLS = tl.constexpr(256)


@triton.jit
def _find_tile(
    query_starts: tl.tensor, decodes: tl.tensor, sequences: tl.tensor, tile: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the prefill that has this tile of the step, and the tile's first query within that prefill.

    The tiles of prefill `i` begin at `i + tokens before it // QUERIES`, so at most one of them is empty.
    """
    origin, sequence = tl.load(query_starts + decodes), decodes - 1
    for first in range(decodes, sequences, _PREFILLS):
        each = first + tl.arange(0, _PREFILLS)
        before = (tl.load(query_starts + each, each < sequences, origin) - origin).to(tl.int32)
        sequence += tl.sum(
            ((each - decodes + before // QUERIES <= tile) & (each < sequences)).to(tl.int32), 0
        )
    own_before = (tl.load(query_starts + sequence) - origin).to(tl.int32)
    return sequence, (tile - (sequence - decodes) - own_before // QUERIES) * QUERIES


@triton.jit(do_not_specialize=["decodes", "sequences"])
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
    sequences: tl.int32,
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
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    sequence, first = _find_tile(query_starts, decodes, sequences, tile, QUERIES)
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
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tensor,
    work: tl.tensor,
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
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes one split, one KV head and one tile of rows, which are each token's group of heads."""
    kv_head, first_row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    split = work + tl.program_id(1) * SPLIT_FIELDS
    count = tl.load(split).to(tl.int32)
    if first_row < count * GROUP:
        first_token, length, table = tl.load(split + 1), tl.load(split + 2), tables + tl.load(split + 3)
        start, stop = tl.load(split + 4).to(tl.int32), tl.load(split + 5).to(tl.int32)
        rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
        own, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
        at = ((first_token + own) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
        real = (own < count)[:, None] & (dims < DIM)
        q, position = tl.load(queries + at, real, 0.0), length.to(tl.int32) - count + own[:, None]
        if kv_scales is not None:
            scale *= tl.load(kv_scales + kv_head)
        # Only the last split ends within a tile, and no token sees beyond that.
        weighted, top, mass = scan(
            nothing_yet(q), q, position, position, keys + kv_head * DIM, values + kv_head * DIM,
            table, start, stop, scale,
            CAP, WINDOW, KV_HEADS * DIM, DIM, BLOCK_SIZE, BLOCK_STRIDE, KEYS, True,
        )  # fmt: skip
        # A row that sees none of the split has no mass and the lowest top, so its zeros weigh nothing.
        mass = tl.where(mass == 0, 1.0, mass)
        if kv_scales is not None:
            weighted *= tl.load(kv_scales + KV_HEADS + kv_head)
        siblings = tl.load(split + 7).to(tl.int32)
        if siblings > 1:
            parts = (tl.load(split + 6).to(tl.int32) + own * siblings) * KV_HEADS * GROUP + heads
            tl.store(partials + parts[:, None] * DIM + dims, weighted / mass[:, None], real)
            tl.store(sizes + parts, top + tl.log2(mass), own < count)
        else:
            if sinks is not None:
                # A spare row may have the lowest top, which would overflow.
                mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - tl.where(own < count, top, 0.0))
            tl.store(out + at, weighted / mass[:, None], real)


def decode_tiles(queries: Tensor, kv_heads: int, width: int) -> tuple[int, tiles.Tiles]:
    """The decode kernel's programs for each split, and its tile. A decode has up to `width` tokens."""
    _, heads, dim = queries.shape
    rows = heads // kv_heads * width
    tile = tiles.decode(tiles.padded(dim), queries.dtype, rows)
    return kv_heads * triton.cdiv(rows, tile.rows), tile


class Attention:
    """The attention of one step. Its layers share the plan of the decodes' splits, which the first makes."""

    def __init__(self, paging: Paging) -> None:
        self._paging = paging
        self._plan = cache(partial(splits.plan, paging))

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
        (tokens, heads, dim), kv_heads = queries.shape, keys.shape[1]
        operands = (queries, launchable(keys), launchable(values), kv_scales, sinks, out)
        width, fp8 = tiles.padded(dim), keys.dtype == torch.float8_e4m3fn
        shape = (
            cap * LOG2_E.value,
            paging.window,
            kv_heads,
            heads // kv_heads,
            dim,
            width,
            paging.block_size,
            paging.block_stride,
        )
        scale *= LOG2_E.value
        if paging.decodes:
            programs, tile = decode_tiles(queries, kv_heads, paging.width)
            plan = self._plan(programs, tile)
            partials = queries.new_empty(plan.slots, heads, dim, dtype=torch.float32)
            sizes = partials.new_empty(plan.slots, heads)
            _decode[(programs, len(plan.splits))](
                *operands, partials, sizes, plan.splits, paging.tables, scale, *shape,
                tile.rows, tile.columns,
                num_warps=tile.warps, num_stages=tile.stages,
                maxnreg=tiles.decode_registers(width, queries.dtype, fp8),
            )  # fmt: skip
            splits.merge(plan, partials, sizes, sinks, out)
        if prefills := len(paging.lengths) - paging.decodes:
            tile = tiles.prefill(width, queries.dtype, fp8)
            _prefill[(heads, tokens // tile.rows + prefills)](
                *operands, paging.lengths, paging.query_starts, paging.table_starts, paging.tables,
                paging.last_seen, paging.decodes, len(paging.lengths), scale, *shape, tile.rows, tile.columns,
                num_warps=tile.warps, num_stages=tile.stages, maxnreg=tiles.prefill_registers(width),
            )  # fmt: skip
        return out
