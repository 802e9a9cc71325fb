"""Gated DeltaNet's sizes, tensors and state. The ranks divide its key heads."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import ClassVar

import msgspec

from hotseat_engine.models.cache import StateCache
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import MatrixSlice, Shard, Weight


class DeltaNetNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's names, within a layer."""

    # Each is one module whose rows are grouped by key head, or two plain ones: qkv and z, and b and a.
    qkvz: str | tuple[str, str]
    ba: str | tuple[str, str]
    # These are modules.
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
        """The image has all of q, then k, v and z. Quantized checkpoints leave b and a in 16 bits."""
        names, shard = self.names, scope.model.shard
        yield from scope.column_parallel("entry", self._qkvz(scope))
        yield from scope.column_parallel("gates", self._ba(scope))

        stored = (self.channels(shard) * shard.ranks, 1, self.taps)
        taps = [scope.part(f"{names.convolution}.weight", stored, cut) for cut in self._own_channels(shard)]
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
        # The reference kernels work in float32, so each number counts twice. That also leaves room for the
        # chunks' two matrices on a GPU, each of which takes 64 numbers for a token's head.
        return 2 * self.channels(model.shard)

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The reference kernels copy every sequence's recent inputs, and a batch of states."""
        recent = 16 * (self.taps + model.draft_tokens) * self.channels(model.shard)
        state = 12 * model.shard.count(self.heads) * self.key_dim * self.value_dim
        return max_num_seqs * recent + min(max_num_seqs, 64) * state

    def _own_channels(self, shard: Shard) -> list[slice]:
        """This rank's q, k and v, where the checkpoint has all of q, then k and v."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        spans = ((0, shard.span(keys)), (keys, shard.span(keys)), (2 * keys, shard.span(values)))
        return [slice(start + own.start, start + own.stop) for start, own in spans]

    def _qkvz(self, scope: Scope) -> list[MatrixSlice]:
        modules, shard, values = self.names.qkvz, scope.model.shard, self.heads * self.value_dim
        if isinstance(modules, str):
            # Where q, k, v and z begin among the rows of one key head.
            edges = list(accumulate([self.key_dim] * 2 + [values // self.key_heads] * 2, initial=0))
            grouped, own = (self.key_heads, edges[-1]), shard.span(self.key_heads)
            return [scope.rows(modules, grouped, own, slice(*span)) for span in pairwise(edges)]
        channels = (self.channels(shard) * shard.ranks,)
        qkv = [scope.rows(modules[0], channels, cut) for cut in self._own_channels(shard)]
        return [*qkv, scope.rows(modules[1], (values,), shard.span(values))]

    def _ba(self, scope: Scope) -> list[MatrixSlice]:
        modules, shard = self.names.ba, scope.model.shard
        if isinstance(modules, str):
            grouped, own = (self.key_heads, 2, self.heads // self.key_heads), shard.span(self.key_heads)
            return [scope.rows(modules, grouped, own, slice(i, i + 1)) for i in range(2)]
        return [scope.rows(module, (self.heads,), shard.span(self.heads)) for module in modules]
