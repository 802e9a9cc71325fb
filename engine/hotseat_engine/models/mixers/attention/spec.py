"""Attention's sizes, tensors and cache. The ranks divide its heads."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec

from hotseat_engine.models.cache import PagedCache
from hotseat_engine.models.rope import Rope
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import Shard, Weight


class AttentionNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules, within a layer."""

    q: str
    k: str
    # This equals `k` if the values come from the keys' projection.
    v: str
    out: str
    q_norm: str
    k_norm: str
    # This is a tensor's whole name.
    sinks: str = ""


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
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False
    # Each head's output passes a sigmoid gate, whose rows are stored beside those of its query.
    gated: bool = False
    # Each head has a learned score that joins its softmax and has no value, so it may attend to nothing.
    sinks: bool = False
    # If set, the layer writes no KV and reads that of this layer. An assistant names a layer of its target.
    reads: int | None = None

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        return (self.rope.frequencies,) if self.rope else ()

    def weights(self, scope: Scope) -> Iterator[Weight]:
        names, shard, dim = self.names, scope.model.shard, self.head_dim
        queries, heads = (self.heads, 1 + self.gated, dim), shard.span(self.heads)
        qkv, norms = [scope.rows(names.q, queries, heads, slice(0, 1))], [names.q_norm]
        if self.reads is None:
            kv_heads = shard.span(self.kv_heads)
            qkv += [scope.rows(module, (self.kv_heads, dim), kv_heads) for module in (names.k, names.v)]
            norms.append(names.k_norm)
        yield from scope.column_parallel("qkv", qkv, bias=self.qkv_bias)
        if self.gated:
            gates = scope.rows(names.q, queries, heads, slice(1, 2))
            yield from scope.column_parallel("head_gates", [gates], bias=self.qkv_bias)
        if self.qk_norm:
            yield scope.norm("head_norms", dim, *norms)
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
        return PagedCache(shape=shape, dtype=model.dtype, window=self.window, arrays=2, reads=self.reads)

    def width(self, model: CommonSpec) -> int:
        return model.shard.count(self.heads) * self.head_dim

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The reference kernel copies one layer's KV of the longest sequence, and builds masks for it."""
        # With a cap it also holds the scores of a tile of queries, and a copy of the keys for each head.
        # With sinks it holds those for 1,024 keys at a time.
        scored = max_model_len if self.cap else min(max_model_len, 1024) * self.sinks
        scores = scored * model.shard.count(self.heads) * (1536 + 6 * self.head_dim)
        return max_model_len * (3 * self.cache(model).row_bytes + 1024) + scores
