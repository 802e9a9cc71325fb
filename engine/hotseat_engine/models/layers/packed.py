"""One step of a pooling model: whole texts that lie end to end, without padding and without a cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from torch import Tensor

from hotseat_kernels.interface.attention import AttendPacked, Packing, Rotation
from hotseat_kernels.interface.kernels import Kernels

# What passes from one layer to the next. Each tensor is [tokens, hidden].
State = tuple[Tensor, ...]
_Shared = TypeVar("_Shared")


@dataclass(frozen=True)
class PackedInputs:
    """A step's texts, and what its layers compute from them once and then share. All tensors are int64."""

    # Each [tokens]: the token, its position in its text, and its type, which is 1 in a pair's second part.
    tokens: Tensor
    positions: Tensor
    types: Tensor
    # [texts + 1]: where each text begins, and then the number of tokens.
    starts: Tensor
    # [texts]: how many of its first tokens are left out of the pool.
    unpooled: Tensor
    longest: int
    _shared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def attention(self, kernels: Kernels, *, causal: bool, window: int) -> AttendPacked:
        prepare, packing = kernels.packed_attention, Packing(self.starts, self.longest, causal, window)
        return self._once((id(prepare), causal, window), lambda: prepare(packing))

    def rotation(self, frequencies: Tensor, magnitude: float) -> Rotation:
        def rotation() -> Rotation:
            angles = self.positions[:, None] * frequencies
            return angles.cos().mul_(magnitude), angles.sin().mul_(magnitude)

        return self._once((id(frequencies), magnitude), rotation)

    def _once(self, key: Hashable, work: Callable[[], _Shared]) -> _Shared:
        if key not in self._shared:
            self._shared[key] = work()
        return cast(_Shared, self._shared[key])
