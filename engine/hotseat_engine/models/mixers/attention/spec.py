"""Attention's sizes, tensors and cache. The ranks divide its heads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import msgspec

from hotseat_engine.errors import Unservable
from hotseat_engine.models.cache import PagedCache
from hotseat_engine.models.rope import Rope
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ITEM_SIZE, Element, MatrixSlice, Part, Shard, Weight


class AttentionNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules, within a layer."""

    # All three are equal if one module holds the queries' rows, then the keys' and then the values'.
    q: str
    k: str
    # This equals `k` if the values come from the keys' projection.
    v: str
    out: str
    q_norm: str
    k_norm: str
    # This is a tensor's whole name.
    sinks: str = ""


class QueryGrowth(msgspec.Struct, frozen=True):
    """Llama 4's scaling: a query is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


class Attention(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    implementation: ClassVar[str] = "hotseat_engine.models.mixers.attention.layer:AttentionLayer"

    names: AttentionNames
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    # A token sees this many positions, its own included. 0 means all of them.
    window: int = 0
    # Scores are bounded by this, through tanh. 0 leaves them unbounded.
    cap: float = 0.0
    query_growth: QueryGrowth | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False
    # Each head's output passes a sigmoid gate, whose rows are stored beside those of its query.
    gated: bool = False
    # Each head has a learned score that joins its softmax and has no value, so it may attend to nothing.
    sinks: bool = False
    # If set, the tokens of an image's tile also see those that follow them in it.
    whole_tiles: bool = False
    # If set, the layer writes no KV and reads that of this layer. An assistant names a layer of its target.
    reads: int | None = None

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        return tuple(filter(None, (self.rope.frequencies, self.rope.long_frequencies))) if self.rope else ()

    def weights(self, scope: Scope) -> Iterator[Weight]:
        names, shard, dim = self.names, scope.model.shard, self.head_dim
        queries, heads = (self.heads, 1 + self.gated, dim), shard.span(self.heads)
        yield from scope.column_parallel("qkv", self._qkv(scope), bias=self.qkv_bias)
        if self.gated:
            gates = scope.rows(names.q, queries, heads, slice(1, 2))
            yield from scope.column_parallel("head_gates", [gates], bias=self.qkv_bias)
        if self.qk_norm:
            norms = (names.q_norm, names.k_norm) if self.reads is None else (names.q_norm,)
            yield scope.norm("head_norms", dim, *norms)
        if scope.model.fp8_kv and self.reads is None and (scales := scope.kv_scales(names.k, names.v)):
            parts = [part for stored in scales for part in self._for_each_kv_head(stored, shard)]
            weight = scope.weight("kv_scales", (2, shard.count(self.kv_heads)), "float32", parts)
            # A writer that has not calibrated a scale leaves 0 or -1 in its place.
            yield replace(weight, positive=True)
        if self.sinks:
            own = scope.part(names.sinks, (self.heads,), heads)
            yield scope.weight("sinks", (shard.count(self.heads),), "float32", [own])
        yield from scope.row_parallel("out", names.out, self.heads * dim, bias=self.out_bias)

    def divided(self, shard: Shard) -> dict[str, int]:
        # Ranks may outnumber KV heads, as long as equally many ranks hold each head.
        kv_heads = {"key-value heads": self.kv_heads} if shard.ranks % self.kv_heads else {}
        return {"attention heads": self.heads} | kv_heads

    def cache(self, model: CommonSpec) -> PagedCache:
        shape = (model.shard.count(self.kv_heads), self.head_dim)
        dtype: Element = "float8_e4m3fn" if model.fp8_kv else model.dtype
        return PagedCache(shape=shape, dtype=dtype, window=self.window, arrays=2, reads=self.reads)

    def width(self, model: CommonSpec) -> int:
        return model.shard.count(self.heads) * self.head_dim

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The reference kernel copies one layer's KV of the longest sequence, and builds masks for it."""
        # With a cap it also holds the scores of a tile of queries, and a copy of the keys for each head.
        # With sinks it holds those for 1,024 keys at a time.
        scored = max_model_len if self.cap else min(max_model_len, 1024) * self.sinks
        scores = scored * model.shard.count(self.heads) * (1536 + 6 * self.head_dim)
        row = model.shard.count(self.kv_heads) * self.head_dim * ITEM_SIZE[model.dtype]
        return max(max_model_len * (3 * row + 1024) + scores, self.split_scratch(model))

    def split_scratch(self, model: CommonSpec) -> int:
        """What the GPU's decode kernel needs in its place: a float32 tile for each of 1,024 programs."""
        rows = model.shard.count(self.heads) // model.shard.count(self.kv_heads) * (1 + model.draft_tokens)
        return 1024 * 4 * min(rows * (self.head_dim + 1), 64 * 129)

    def _qkv(self, scope: Scope) -> list[MatrixSlice]:
        names, dim = self.names, self.head_dim
        heads, kv_heads = scope.model.shard.span(self.heads), scope.model.shard.span(self.kv_heads)
        if names.q == names.k:
            firsts = (self.heads, self.heads + self.kv_heads)
            cuts = [heads, *(slice(first + kv_heads.start, first + kv_heads.stop) for first in firsts)]
            return [scope.rows(names.q, (self.heads + 2 * self.kv_heads, dim), cut) for cut in cuts]
        queries = scope.rows(names.q, (self.heads, 1 + self.gated, dim), heads, slice(0, 1))
        written = (names.k, names.v) if self.reads is None else ()
        return [queries, *(scope.rows(module, (self.kv_heads, dim), kv_heads) for module in written)]

    def _for_each_kv_head(self, scales: Part, shard: Shard) -> list[Part]:
        """This rank's scales, of a tensor that has one for all KV heads or one for each."""
        if scales.elements == 1:
            return [replace(scales, view=(1,))] * shard.count(self.kv_heads)
        if scales.elements != self.kv_heads:
            raise Unservable(
                "UnsupportedQuantization",
                f"tensor {scales.source} has {scales.elements} scales, and a KV cache in fp8 takes one, or "
                f"one for each of the {self.kv_heads} key-value heads. Leave --kv-cache-dtype out.",
            )
        return [replace(scales, view=(self.kv_heads,), cut=(shard.span(self.kv_heads),))]
