"""Gated DeltaNet's sizes, tensors and state. The ranks divide its key heads."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import ClassVar

import msgspec

from hotseat_engine.models.cache import StateCache
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import Shard, Weight


class DeltaNetNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's names, within a layer."""

    # These are modules.
    qkvz: str
    ba: str
    convolution: str
    norm: str
    out: str
    # These are tensors.
    log_decay: str
    decay_bias: str


class DeltaNet(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A short convolution over the inputs, and then a matrix for each head in place of KV."""

    implementation: ClassVar[str] = "hotseat_engine.models.mixers.delta_net.layer:DeltaNetLayer"

    names: DeltaNetNames
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    # The convolution spans this many positions.
    taps: int

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        return ()

    def channels(self, shard: Shard) -> int:
        """The width of this rank's convolution, which covers q, k and v."""
        return (2 * self.key_heads * self.key_dim + self.heads * self.value_dim) // shard.ranks

    def weights(self, scope: Scope) -> Iterator[Weight]:
        """The checkpoint groups its rows by key head. The image has all of q, then k, v, b, a and z."""
        names, shard, group = self.names, scope.model.shard, self.heads // self.key_heads
        own = shard.span(self.key_heads)
        # The sizes of q, k, v and z for one key head, and where each begins.
        widths = (self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim)
        edges = list(accumulate(widths, initial=0))
        *qkv, z = (
            scope.rows(names.qkvz, (self.key_heads, edges[-1]), own, slice(*span)) for span in pairwise(edges)
        )
        ba = [scope.rows(names.ba, (self.key_heads, 2, group), own, slice(i, i + 1)) for i in range(2)]
        yield from scope.column_parallel("entry", [*qkv, *ba, z])

        # The convolution's channels are not grouped: the checkpoint has all of q, then k and v.
        stored, taps = (self.channels(shard) * shard.ranks, 1, self.taps), []
        for edge, width in zip(edges, widths[:3], strict=False):
            start = edge * self.key_heads
            cut = slice(start + own.start * width, start + own.stop * width)
            taps.append(scope.part(f"{names.convolution}.weight", stored, cut))
        yield scope.weight("taps", (self.channels(shard), self.taps), "float32", taps)

        for name, source in (("log_decay", names.log_decay), ("decay_bias", names.decay_bias)):
            part = scope.part(source, (self.heads,), shard.span(self.heads))
            yield scope.weight(name, (part.elements,), "float32", [part])
        # This norm's weight is used as it is stored, even in a model with `offset_norms`.
        yield scope.tensor("head_norm", f"{names.norm}.weight", self.value_dim)
        yield from scope.row_parallel("out", names.out, self.heads * self.value_dim)

    def divided(self, shard: Shard) -> dict[str, int]:
        return {"linear attention key heads": self.key_heads}

    def cache(self, model: CommonSpec) -> StateCache:
        """Each head's state is a [value_dim, key_dim] matrix. A position's inputs are q, k, v, b and a."""
        heads = model.shard.count(self.heads)
        return StateCache(
            shape=(self.key_dim,),
            dtype="float32",
            window=self.taps,
            state_rows=heads * self.value_dim,
            input_rows=math.ceil((self.channels(model.shard) + 2 * heads) / self.key_dim),
        )

    def width(self, model: CommonSpec) -> int:
        # The convolution and the reference kernel work in float32, so each number counts twice.
        return 2 * self.channels(model.shard)

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The layer copies every sequence's recent inputs, and the reference kernel a batch of states."""
        recent = 16 * (self.taps + model.draft_tokens) * self.channels(model.shard)
        state = 12 * model.shard.count(self.heads) * self.key_dim * self.value_dim
        return max_num_seqs * recent + min(max_num_seqs, 64) * state
