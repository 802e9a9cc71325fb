"""Attention, and how a step's sequences lie in the KV cache.

One layer's keys, and its values, are each a contiguous `[rows, kv_heads, head_dim]` tensor. Position `p`
of a sequence is in row `block * block_stride + p % block_size`, where `block` is entry `p // block_size`
of its block table. Other rows may be unmapped or hold NaN, so nothing may be computed from them.

Keys and values have the activations' type, or are float8_e4m3fn. In fp8 they may have `kv_scales`, float32
[2, kv_heads], for keys and for values: a number is divided by its scale as it is stored, and saturates.
"""

from dataclasses import dataclass, field, fields
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """A step's sequences: first `decodes` of at most `width` tokens each, then the prefills.

    All tensors are int64. A CUDA graph fixes their shapes and the integers here, and replays with any
    contents. So a sequence may be empty, with no tokens and a length of 0, but every token has a sequence.
    """

    # [sequences]: how many positions each sequence has in the cache, this step's included.
    lengths: Tensor
    # [sequences + 1]: where each one's tokens begin among the step's.
    query_starts: Tensor
    # [sequences]: where each one's block table begins in `tables`.
    table_starts: Tensor
    tables: Tensor
    decodes: int
    # No sequence has more tokens in this step.
    longest_query: int
    # One token and the most drafts. It is the same in all of a model's steps, since it chooses a kernel.
    width: int = field(default=1, kw_only=True)

    def paging(
        self, block_size: int, block_stride: int, window: int, last_seen: Tensor | None = None
    ) -> "Paging":
        own = {each.name: getattr(self, each.name) for each in fields(Sequences)}
        return Paging(
            **own, block_size=block_size, block_stride=block_stride, window=window, last_seen=last_seen
        )


@dataclass(frozen=True)
class Paging(Sequences):
    """A step's sequences, with the geometry in which one kind of layer finds them in the cache."""

    block_size: int
    block_stride: int
    # A token sees this many positions, its own included. 0 means all of them.
    window: int = 0
    # [tokens]: the last position that each token sees, in place of its own. For a token of an image that is
    # attended in both directions, it is the image's last position, which must be among the step's. It never
    # falls along a sequence, and only prefills look ahead. The window still counts back from the token.
    last_seen: Tensor | None = None


@dataclass(frozen=True)
class Packing:
    """Whole sequences that lie end to end, without padding and without a cache. None of them is empty."""

    # int64 [sequences + 1]: where each one's tokens begin, and then the number of tokens.
    starts: Tensor
    longest: int
    # True if a token sees none of those that follow it.
    causal: bool = False
    # A token sees only those that are less than this far from it, on either side. 0 means all of them.
    window: int = 0


@dataclass(frozen=True)
class PackedHeads:
    """The heads of a layer that attends over packed sequences. A `cap` bounds scores through tanh."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float = 0.0


# The cosines and sines of a step's rotary angles, each float32 [tokens, pairs]. The pairs are the two halves
# of a head's first `2 * pairs` numbers.
Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms of each head, which come before the rotation."""

    # [2, head_dim]: the weights for queries and for keys. A layer that writes no keys has only the first row.
    weights: Tensor
    eps: float
    # True if the values are normed too. Their norm has no weight.
    values: bool


class RopeWrite(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        rotation: Rotation | None,
        norms: HeadNorms | None,
        keys: Tensor,
        values: Tensor,
        rows: Tensor | None,
        kv_scales: Tensor | None = None,
    ) -> Tensor:
        """Rotates q and k, stores k and v in `rows`, and returns q as [tokens, heads, head_dim].

        Without `rows`, `qkv` holds queries alone.
        """


class Attend(Protocol):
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
        """Causal attention over the cache, in the shape of `queries`. A `cap` bounds scores through tanh.

        `sinks` is float32 [heads]: one more score in each head's softmax, whose value is zero.
        """


class AttendPacked(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        heads: PackedHeads,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
        sinks: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """Norms and rotates the heads as `RopeWrite` does, and attends within each sequence.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and the result is [tokens, heads * head_dim].
        `biases` is float32 [heads, 2 * reach + 1]. Query `i` adds the entry `reach + j - i`, or the nearest
        one that there is, to its score for key `j`, after any cap.
        """
