"""Splits a step's decodes along their keys, each by its own length, and merges the splits' results.

The plan is made on the GPU, once in a step, so a CUDA graph replays with any lengths. A budget of splits is
shared in proportion to the sequences' keys, which bounds the scratch memory and the longest program alike.
`attention.py` has the kernel that runs between the two here.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.attention import Paging
from hotseat_kernels.triton.softmax import LOG2_E
from hotseat_kernels.triton.tiles import Tiles

# The budget makes about this many programs, several for each SM.
_PROGRAMS = 1024
# One program merges all splits of a head, so more than these would take longer than they save.
_MOST_SPLITS = tl.constexpr(256)
# The plan's kernel reads this many sequences at a time.
_SEQUENCES = tl.constexpr(256)
# The numbers in one row of `Plan.splits` and of `Plan.merges`.
SPLIT_FIELDS, _MERGE_FIELDS = tl.constexpr(8), tl.constexpr(3)


class Plan(NamedTuple):
    """The work of a step's decodes. The tensors are int64, and their unused rows are zeros."""

    # A row for each split. It has its sequence's number of tokens, first token, length and table start, then
    # its own first key and the key after its last, its first token's slot, and its sequence's splits.
    splits: Tensor
    # A row for each token of a sequence with several splits: their number, the token, and its first slot.
    merges: Tensor
    # A slot holds the result of one split for one token. Those of a token are side by side.
    slots: int


def plan(paging: Paging, programs: int, tile: Tiles) -> Plan:
    """Plans for a decode kernel with this tile, which takes `programs` programs for each split."""
    # A shorter split would write nearly as many bytes as it reads.
    least = triton.cdiv(4 * tile.rows, tile.columns)
    # Short tables cannot hold enough keys for a large budget. This bound never changes the splits.
    possible = len(paging.tables) * paging.block_size // (least * tile.columns) + paging.decodes
    budget = max(min(_PROGRAMS // programs, _MOST_SPLITS.value, possible), 2)
    sizes = [
        (budget + paging.decodes) * SPLIT_FIELDS.value,
        min(paging.decodes, budget // 2) * paging.width * _MERGE_FIELDS.value,
    ]
    splits, merges = paging.lengths.new_zeros(sum(sizes)).split_with_sizes(sizes)
    _plan[(paging.decodes,)](
        paging.lengths, paging.query_starts, paging.table_starts, splits, merges,
        paging.window, budget, least, tile.columns,
    )  # fmt: skip
    return Plan(
        splits.view(-1, SPLIT_FIELDS.value), merges.view(-1, _MERGE_FIELDS.value), budget * paging.width
    )


def merge(work: Plan, partials: Tensor, sizes: Tensor, sinks: Tensor | None, out: Tensor) -> None:
    """`partials` is float32 [slots, heads, dim], and `sizes` has the logarithm of each one's mass."""
    tokens, heads, dim = out.shape
    padded = triton.next_power_of_2(dim)
    _merge[(min(len(work.merges), tokens), heads)](
        work.merges, partials, sizes, sinks, out, heads, dim, padded, min(8192 // padded, 64)
    )


@triton.jit
def _extent(
    lengths: tl.tensor,
    query_starts: tl.tensor,
    sequences: tl.tensor,
    stop: tl.tensor,
    window: tl.tensor,
    keys: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each sequence's tokens, the oldest key that they see, and their tiles of keys. From `stop` on, none."""
    real = sequences < stop
    length = tl.load(lengths + sequences, real, 0).to(tl.int32)
    count = tl.load(query_starts + sequences + 1, real, 0) - tl.load(query_starts + sequences, real, 0)
    count = count.to(tl.int32)
    oldest = tl.where(window > 0, tl.maximum(length - count + 1 - window, 0), 0)
    return count, oldest, tl.cdiv(length - oldest, keys)


@triton.jit(do_not_specialize=["window", "budget", "least", "keys"])
def _plan(
    lengths: tl.tensor,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    splits: tl.tensor,
    merges: tl.tensor,
    window: tl.int32,
    budget: tl.int32,
    least: tl.int32,
    keys: tl.int32,
) -> None:
    """A program takes one sequence, and writes its rows after those of the sequences before it.

    A sequence gets one split for each whole `span` of tiles, or else one. So a split has less than two spans,
    and the sequences with several splits have at most `budget` in all.
    """
    sequence, decodes = tl.program_id(0), tl.num_programs(0)
    count, oldest, tiles = _extent(lengths, query_starts, sequence, decodes, window, keys)
    if count > 0:
        lanes, total = tl.arange(0, _SEQUENCES), 0
        for first in range(0, decodes, _SEQUENCES):
            total += tl.sum(_extent(lengths, query_starts, first + lanes, decodes, window, keys)[2], 0)
        span = tl.maximum(tl.cdiv(total, budget), least)
        first_split, first_merge, first_slot = 0, 0, 0
        for first in range(0, sequence, _SEQUENCES):
            counts, _, their_tiles = _extent(lengths, query_starts, first + lanes, sequence, window, keys)
            theirs = tl.where(counts > 0, tl.maximum(their_tiles // span, 1), 0)
            merged = tl.where(theirs > 1, counts, 0)
            first_split += tl.sum(theirs, 0)
            first_merge += tl.sum(merged, 0)
            first_slot += tl.sum(merged * theirs, 0)

        own = tl.maximum(tiles // span, 1)
        first_token, length = tl.load(query_starts + sequence), tl.load(lengths + sequence)
        split = tl.arange(0, _MOST_SPLITS)
        row, used = splits + (first_split + split) * SPLIT_FIELDS, split < own
        tl.store(row, count, used)
        tl.store(row + 1, first_token, used)
        tl.store(row + 2, length, used)
        tl.store(row + 3, tl.load(table_starts + sequence), used)
        tl.store(row + 4, oldest + split * tiles // own * keys, used)
        tl.store(row + 5, tl.minimum(oldest + (split + 1) * tiles // own * keys, length), used)
        tl.store(row + 6, first_slot + split, used)
        tl.store(row + 7, own, used)
        if own > 1:
            for token in range(count):
                entry = merges + (first_merge + token) * _MERGE_FIELDS
                tl.store(entry, own)
                tl.store(entry + 1, first_token + token)
                tl.store(entry + 2, first_slot + token * own)


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes one head of one token, and averages its splits with the weights 2 ** size."""
    row, head = merges + tl.program_id(0) * _MERGE_FIELDS, tl.program_id(1)
    splits = tl.load(row).to(tl.int32)
    if splits > 0:
        first_part, dims = tl.load(row + 2) * HEADS + head, tl.arange(0, WIDTH)
        every = tl.arange(0, _MOST_SPLITS)
        all_sizes = tl.load(sizes + first_part + every * HEADS, every < splits, float("-inf"))
        top = tl.max(all_sizes, 0)
        mass = tl.sum(tl.exp2(all_sizes - top), 0)
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head) * LOG2_E - top)
        weighted = tl.zeros([WIDTH], tl.float32)
        for first in range(0, splits, SPLITS):
            split = first + tl.arange(0, SPLITS)[:, None]
            parts, used = first_part + split * HEADS, split < splits
            weights = tl.exp2(tl.load(sizes + parts, used, float("-inf")) - top)
            partial = tl.load(partials + parts * DIM + dims[None, :], used & (dims < DIM)[None, :], 0.0)
            weighted += tl.sum(partial * weights, 0)
        tl.store(out + (tl.load(row + 1) * HEADS + head) * DIM + dims, weighted / mass, dims < DIM)
