"""The choice of a token from each row of logits."""

import math
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Draws:
    """How each row of some logits is sampled."""

    # float64 [rows, 4]: the temperature, which is 0 for greedy, min-p, top-k and top-p. They apply in that
    # order. Top-k is at most the vocabulary's size. Of equal logits, the lower token ranks first.
    params: Tensor
    # int64 [rows]: what seeds each row's noise.
    keys: Tensor
    # Whether top-k or top-p cuts any row.
    cut: bool


def race_side(vocab: int) -> int:
    """Sampling first picks one of this many runs of the vocabulary, and then one of its as many tokens."""
    return math.isqrt(vocab - 1) + 1


class Sample(Protocol):
    def __call__(self, logits: Tensor, draws: Draws | None) -> Tensor:
        """Returns int64 [2, rows]: a token for each row, and whether that row is sound. None is all greedy.

        A row is not sound if it has a NaN or no finite maximum. Its token is then any valid one.
        """
