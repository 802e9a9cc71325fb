"""The collective operations through which a model's ranks combine their results."""

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """Every rank makes the same calls, with contiguous tensors of one shape, and gets the same result."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over the ranks, and may overwrite `x`. CUDA graphs capture this call."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, as [ranks, *x.shape]."""


class _Alone:
    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)


ALONE: Collectives = _Alone()
