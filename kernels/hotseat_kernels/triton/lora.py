"""The low-rank updates of a step's adapters, in two launches for each linear layer.

A program takes a tile of one adapter's tokens, and finds that adapter's rank and matrices in its slot's
table. So the launches are the same for every mix of adapters, and one graph serves them all.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.linear import LORA_FIELDS, AdapterBatch, Site
from hotseat_kernels.reference.lora import token_tiles

# A program's tokens, the part of the rank that it takes at a time, and its outputs or bytes of inputs.
_ROWS, _RANKS, _COLUMNS, _DEPTH_BYTES = 16, 16, 64, 256
# A step of few tiles is split along its inputs, into at most this many parts and this many programs.
_SPLITS, _PROGRAMS = 8, 256
# Unless it is given a limit, ptxas aims at fewer registers than the expansion needs, and spills.
_REGISTERS = 128


@triton.jit(do_not_specialize=["entry", "splits"])
def _shrink(
    x: tl.tensor,
    low: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    table_stride: tl.tensor,
    weight_stride: tl.tensor,
    most_rank: tl.tensor,
    entry: tl.tensor,
    splits: tl.tensor,
    INPUTS: tl.constexpr,
    ONE_HOT: tl.constexpr,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`low[tile, segment, split] = x[tile] @ A.T`, over that split of the inputs."""
    tile, segment = tl.program_id(0), tl.program_id(1)
    split, lowest = tl.program_id(2) % splits, tl.program_id(2) // splits * RANKS
    leader = tl.load(tiles + tile * ROWS)
    if leader >= 0:
        slot = tl.load(slots + leader) - 1
        fields = tables + slot * table_stride + (entry + segment) * FIELDS
        rank = tl.load(fields + 2)
        if lowest < rank:
            rows, ranks = tl.arange(0, ROWS), lowest + tl.arange(0, RANKS)
            tokens = tl.load(tiles + tile * ROWS + rows)
            # Rounding tells the compiler that a matrix is aligned.
            a = weights + slot * weight_stride + tl.load(fields + 3) // 16 * 16 + ranks[None, :] * INPUTS
            if ONE_HOT:
                ids = tl.load(x + tokens, tokens >= 0, 0)
                total = tl.load(a + ids[:, None], (ranks < rank)[None, :], 0.0).to(tl.float32)
            else:
                total = tl.zeros([ROWS, RANKS], tl.float32)
                for part in range(split, tl.cdiv(INPUTS, DEPTH), splits):
                    depth = part * DEPTH + tl.arange(0, DEPTH)
                    held = (tokens >= 0)[:, None] & (depth < INPUTS)[None, :]
                    left = tl.load(x + tokens[:, None] * INPUTS + depth[None, :], held, 0.0)
                    inside = (depth < INPUTS)[:, None] & (ranks < rank)[None, :]
                    total = tl.dot(left, tl.load(a + depth[:, None], inside, 0.0), total, "ieee")
            own = ((tile * tl.num_programs(1) + segment) * splits + split) * ROWS + rows
            tl.store(low + own[:, None] * most_rank + ranks[None, :], total)


@triton.jit(do_not_specialize=["entry", "splits"])
def _expand(
    out: tl.tensor,
    low: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    table_stride: tl.tensor,
    weight_stride: tl.tensor,
    most_rank: tl.tensor,
    entry: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[tile, segment's columns] += low[tile, segment].sum(splits) @ B`."""
    tile, segment, start = tl.program_id(0), tl.program_id(1), tl.program_id(2) * COLUMNS
    leader = tl.load(tiles + tile * ROWS)
    if leader >= 0:
        slot = tl.load(slots + leader) - 1
        fields = tables + slot * table_stride + (entry + segment) * FIELDS
        first, width = tl.load(fields) // ALIGNED * ALIGNED, tl.load(fields + 1) // ALIGNED * ALIGNED
        rank = tl.load(fields + 2).to(tl.int32)
        if (rank > 0) & (start < width):
            rows, columns = tl.arange(0, ROWS), start + tl.arange(0, COLUMNS)
            b = weights + slot * weight_stride + tl.load(fields + 4) // 16 * 16 + columns[None, :]
            own = (tile * tl.num_programs(1) + segment) * splits * ROWS + rows
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for lowest in range(0, rank, RANKS):
                ranks = lowest + tl.arange(0, RANKS)
                left = tl.zeros([ROWS, RANKS], tl.float32)
                for split in range(splits):
                    left += tl.load(low + (own + split * ROWS)[:, None] * most_rank + ranks[None, :])
                inside = (ranks < rank)[:, None] & (columns < width)[None, :]
                right = tl.load(b + ranks[:, None] * width, inside, 0.0)
                total = tl.dot(left.to(right.dtype), right, total, "ieee")
            tokens = tl.load(tiles + tile * ROWS + rows)
            at = out + tokens[:, None] * OUTPUTS + first + columns[None, :]
            held = (tokens >= 0)[:, None] & (columns < width)[None, :]
            tl.store(at, tl.load(at, held, 0.0).to(tl.float32) + total, held)


class Lora:
    def __init__(self, batch: AdapterBatch) -> None:
        self._tiles = token_tiles(batch, _ROWS)
        self._rank = triton.cdiv(batch.rank, _RANKS) * _RANKS
        strides = batch.tables.shape[1], batch.weights.shape[1]
        self._step = self._tiles, batch.slots, batch.tables, batch.weights, *strides, self._rank

    def __call__(self, out: Tensor, x: Tensor, site: Site) -> None:
        tiles, segments, one_hot = len(self._tiles), len(site.widths), not x.is_floating_point()
        splits = 1 if one_hot else min(max(_PROGRAMS // tiles, 1), _SPLITS)
        low = out.new_empty(tiles, segments, splits, _ROWS, self._rank, dtype=torch.float32)
        shared, depth = (low, *self._step, site.entry, splits), _DEPTH_BYTES // out.itemsize
        _shrink[tiles, segments, splits * self._rank // _RANKS](
            x.contiguous(), *shared, site.inputs, one_hot, LORA_FIELDS, _ROWS, _RANKS, depth
        )
        _expand[tiles, segments, max(triton.cdiv(max(site.widths), _COLUMNS), 1)](
            out, *shared, site.outputs, math.gcd(16, *site.widths), LORA_FIELDS, _ROWS, _RANKS, _COLUMNS,
            maxnreg=_REGISTERS,
        )  # fmt: skip
