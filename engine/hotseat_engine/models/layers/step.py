"""One step's inputs, and what its layers work out from them once and then share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from torch import Tensor

from hotseat_kernels.interface import Kernels, Sequences

Shared = TypeVar("Shared")


@dataclass(frozen=True)
class Inputs(Sequences):
    """The step's sequences, and their tokens. All tensors are int64."""

    # Each [tokens]: the token, its position in its sequence, and the block that holds that position.
    tokens: Tensor
    positions: Tensor
    blocks: Tensor
    # The tokens whose successors are wanted, as indices into the above.
    picks: Tensor
    # Empty unless the model has a recurrent state: each sequence's drafts, and then its state's blocks.
    drafts: Tensor
    state_tables: Tensor


@dataclass(frozen=True)
class Step:
    inputs: Inputs
    kernels: Kernels
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, work: Callable[["Step"], Shared]) -> Shared:
        if key not in self._shared:
            self._shared[key] = work(self)
        return cast(Shared, self._shared[key])
