"""The operations that a decoder is built from, and how a step's sequences lie in the KV cache.

One layer's keys, and its values, are each a contiguous `[rows, kv_heads, head_dim]` tensor. Position `p`
of a sequence is in row `block * block_stride + p % block_size`, where `block` is entry `p // block_size`
of its table. Other rows may be unmapped or hold NaN, so nothing may be computed from them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Paging:
    """A step's sequences: first `decodes` of one token each, then the prefills. All tensors are int64."""

    # [sequences]: the positions in the cache, this step's included.
    lengths: Tensor
    # [sequences + 1]: where each one's tokens begin among the step's.
    query_starts: Tensor
    # [sequences]: where each one's table begins in `tables`.
    table_starts: Tensor
    tables: Tensor
    decodes: int
    longest_query: int
    block_size: int
    block_stride: int


# The cosines and sines of a step's rotary angles, each float32 [tokens, head_dim / 2].
Rotation = tuple[Tensor, Tensor]


class AddNorm(Protocol):
    def __call__(
        self, residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns `residual + scale * update` and its RMS norm, each [tokens, hidden]."""


class RopeWrite(Protocol):
    def __call__(
        self, qkv: Tensor, rotation: Rotation | None, keys: Tensor, values: Tensor, rows: Tensor
    ) -> Tensor:
        """Rotates q and k, stores k and v in `rows`, and returns q as [tokens, heads, head_dim]."""


class Attend(Protocol):
    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Causal attention over the cache, in the shape of `queries`."""


@dataclass(frozen=True)
class Kernels:
    add_norm: AddNorm
    # [tokens, 2 * inner] to [tokens, inner]: SiLU of the first half, times the second.
    gate: Callable[[Tensor], Tensor]
    rope_write: RopeWrite
    # Called once in a step, so that all layers share what is worked out from the paging.
    attention: Callable[[Paging], Attend]
