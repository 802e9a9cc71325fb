"""Divides the tokens' choices into tiles that each belong to one expert, for the grouped products.

A choice is known by its index, `token * top_k + k`. There are as many tiles as any routing can need, so
nothing is read on the host, and the programs of the spare tiles end at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_WIDTH = 1024
# Up to this many tokens need no ordering if one tile holds them all.
_FEW_TOKENS = tl.constexpr(16)


class Groups(NamedTuple):
    """The tiles of one layer's choices. All tensors are int32."""

    # [tokens, top_k]: each choice's expert.
    chosen: Tensor
    # [tiles, rows] and [tiles]: each tile's choices, and its expert. -1 stands for none.
    order: Tensor
    owners: Tensor

    @classmethod
    def of(cls, chosen: Tensor, experts: int, rows: int) -> "Groups":
        count = chosen.numel()
        if len(chosen) <= rows <= _FEW_TOKENS.value:
            # `tile_of` reads only `chosen` then, and has a tile for each choice.
            return cls(chosen, chosen, chosen.flatten())
        tiles = count // rows + min(experts, count)
        order, owners = chosen.new_empty(tiles, rows), chosen.new_empty(tiles)
        _order[(experts,)](chosen, order, owners, count, rows, tiles, _WIDTH)
        return cls(chosen, order, owners)


@triton.jit(do_not_specialize=["count", "rows", "tiles"])
def _order(
    chosen: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    count: int,
    rows: int,
    tiles: int,
    WIDTH: tl.constexpr,
) -> None:
    """A counting sort, in which a program gathers one expert's choices and waits for no other program."""
    expert, lanes = tl.program_id(0), tl.arange(0, WIDTH)
    earlier, own = tl.zeros([WIDTH], tl.int32), tl.zeros([WIDTH], tl.int32)
    for first in range(0, count, WIDTH):
        experts = tl.load(chosen + first + lanes, first + lanes < count, -1)
        earlier += ((experts >= 0) & (experts < expert)).to(tl.int32)
        own += (experts == expert).to(tl.int32)
    before, size = tl.sum(earlier), tl.sum(own)
    # The earlier experts fill some tiles, and each of them that was chosen may begin one more.
    start = before // rows + tl.minimum(expert, before)
    used = start + tl.cdiv(size, rows)
    stop = (before + size) // rows + tl.minimum(expert + 1, before + size)
    stop = tl.where(expert + 1 == tl.num_programs(0), tiles, stop)
    for first in range(start, stop, WIDTH):
        tl.store(owners + first + lanes, tl.where(first + lanes < used, expert, -1), first + lanes < stop)
    padding = start * rows + size + lanes
    tl.store(order + padding, -1, padding < used * rows)
    # Each lane has a run of places to itself, so the loop needs no sum across the lanes.
    places = start * rows + tl.cumsum(own, 0) - own
    for first in range(0, count, WIDTH):
        hits = tl.load(chosen + first + lanes, first + lanes < count, -1) == expert
        tl.store(order + places, first + lanes, hits)
        places += hits.to(tl.int32)


@triton.jit
def tile_of(
    tile: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's expert and its choices. A spare tile's expert is negative, as an empty row is."""
    rows, expert = tl.arange(0, ROWS), tl.load(owners + tile)
    if ROWS <= _FEW_TOKENS and tokens <= ROWS:
        # The rows are the tokens, and an expert gets the tile of the first choice that names it.
        ks = tl.arange(0, triton.next_power_of_2(TOP_K))
        every = rows[:, None] * TOP_K + ks[None, :]
        hits = tl.load(chosen + every, (rows < tokens)[:, None] & (ks < TOP_K)[None, :], -1) == expert
        choices = tl.max(tl.where(hits, every, -1), 1)
        expert = tl.where((tl.min(tl.where(hits, every, tile)) == tile) & (expert < EXPERTS), expert, -1)
    else:
        choices = tl.load(order + tile * ROWS + rows, expert >= 0, -1)
    return expert, choices


@triton.jit
def position(width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a program's tile of rows, and which of the `width` tiles of columns it takes.

    Programs that run together cover 8 tiles of rows, and so share both inputs and weights in the cache.
    """
    program = tl.program_id(0)
    tile, across = tl.swizzle2d(program // width, program % width, tl.num_programs(0) // width, width, 8)
    return tile, across
