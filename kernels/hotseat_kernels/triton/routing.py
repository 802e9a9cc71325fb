"""How a grouped product divides the tokens' choices, sorted by expert, among its programs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Routing(NamedTuple):
    """The tokens' choices in the order of their experts, and where each expert's begin."""

    order: Tensor
    starts: Tensor

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Routing":
        ranked, order = choices.sort()
        return cls(order, torch.searchsorted(ranked, torch.arange(experts + 1, device=choices.device)))

    def programs(self, rows: int) -> int:
        """The most tiles of this many choices that any routing can need."""
        return len(self.order) // rows + min(len(self.starts) - 1, len(self.order))


@triton.jit
def tile_of(
    program: tl.tensor, order: tl.tensor, starts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a program's expert, its choices, and which of those exist.

    A program that this routing does not need gets the expert `EXPERTS`.
    """
    ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(starts + ids + 1, ids < EXPERTS, 0) - tl.load(starts + ids, ids < EXPERTS, 0)
    programs = tl.cdiv(counts.to(tl.int32), ROWS)
    before = tl.cumsum(programs, 0) <= program
    expert = tl.minimum(tl.sum(before.to(tl.int32), 0), EXPERTS)
    tile = program - tl.sum(tl.where(before, programs, 0), 0)
    places = tl.load(starts + expert) + tile * ROWS + tl.arange(0, ROWS)
    taken = places < tl.load(starts + expert + 1, expert < EXPERTS, 0)
    return expert, tl.load(order + places, taken, 0), taken
