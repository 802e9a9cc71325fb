"""An encoder's sizes and tensors. The ranks divide its heads, its inner columns and its vocabulary."""

from collections.abc import Iterator

import msgspec

from hotseat_engine.models.activations import Nonlinearity
from hotseat_engine.models.rope import Rope
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ALL, Weight


class EncoderNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules."""

    # These lie outside the layers. A model without such a table has no name for it.
    embedding_norm: str
    positions: str = ""
    token_types: str = ""
    distance_biases: str = ""
    # These lie within a layer. `qkv` is three modules, or one that holds all three.
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    # The oldest checkpoints call a norm's tensors gamma and beta.
    norm_tensors: tuple[str, str] = ("weight", "bias")


class EncoderLayer(msgspec.Struct, frozen=True):
    """What differs from one layer to the next."""

    rope: Rope | None = None
    # A token sees only those that are less than this far from it, on either side. 0 means all of them.
    window: int = 0


class Encoder(msgspec.Struct, frozen=True, kw_only=True):
    names: EncoderNames
    layers: tuple[EncoderLayer, ...]
    heads: int
    inner: int
    activation: Nonlinearity
    # BERT has a norm after each branch's sum. ModernBERT has one before each branch, and one at the end.
    pre_norm: bool = False
    # True if the activation of one half of `up` multiplies the other half.
    gated: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    # The rows of the tables of positions and of token types, or 0.
    positions: int = 0
    token_types: int = 0
    # RoBERTa gives this token a position of its own, and counts the others' from the next one.
    padding: int | None = None
    # MPNet adds a learned bias to each head's scores, from a table with so many rows. The tuple has the row
    # for each distance from query to key, with 0 in its middle. Its ends serve all greater distances too.
    buckets: int = 0
    distance_buckets: tuple[int, ...] = ()

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        return tuple(layer.rope.frequencies for layer in self.layers if layer.rope)

    def weights(self, model: CommonSpec) -> Iterator[Weight]:
        names, naming, hidden = self.names, model.naming, model.hidden_size
        ends = Scope(model, "", naming.prefix)
        yield Scope(model, "", "").embedding("embedding", naming.embedding, hidden)
        if self.positions:
            yield ends.tensor("positions", f"{names.positions}.weight", self.positions, hidden)
        if self.token_types:
            yield ends.tensor("token_types", f"{names.token_types}.weight", self.token_types, hidden)
        if self.buckets:
            yield self._distance_biases(ends)
        yield from self._norm(ends, "embedding_norm", names.embedding_norm)
        for index in range(len(self.layers)):
            yield from self._layer(Scope(model, f"layers.{index}.", naming.layer_prefix(index)), index)
        if self.pre_norm:
            yield from self._norm(ends, "norm", naming.norm)

    def divided(self) -> dict[str, int]:
        """The counts that the number of ranks must divide, by the words that an error uses for them."""
        return {"attention heads": self.heads, "MLP columns": self.inner}

    def _distance_biases(self, scope: Scope) -> Weight:
        """The table as attention takes it, with a row for each of this rank's heads."""
        source, stored = f"{self.names.distance_biases}.weight", (self.buckets, self.heads)
        heads = range(self.heads)[scope.model.shard.span(self.heads)]
        parts = [
            scope.part(source, stored, slice(bucket, bucket + 1), slice(head, head + 1))
            for head in heads
            for bucket in self.distance_buckets
        ]
        return scope.weight("distance_biases", (len(heads), len(self.distance_buckets)), "float32", parts)

    def _layer(self, scope: Scope, index: int) -> Iterator[Weight]:
        names, shard, hidden = self.names, scope.model.shard, scope.model.hidden_size
        heads = (3 // len(names.qkv), self.heads, hidden // self.heads)
        qkv = [scope.rows(module, heads, ALL, shard.span(self.heads)) for module in names.qkv]
        yield from scope.column_parallel("qkv", qkv, bias=self.attention_bias)
        yield from scope.row_parallel("out", names.out, hidden, bias=self.attention_bias)
        # Before the first layer, the embeddings' norm serves.
        if index or not self.pre_norm:
            yield from self._norm(scope, "attention_norm", names.attention_norm)
        up = scope.rows(names.up, (1 + self.gated, self.inner), ALL, shard.span(self.inner))
        yield from scope.column_parallel("up", [up], bias=self.mlp_bias)
        yield from scope.row_parallel("down", names.down, self.inner, bias=self.mlp_bias)
        yield from self._norm(scope, "mlp_norm", names.mlp_norm)

    def _norm(self, scope: Scope, name: str, module: str) -> Iterator[Weight]:
        weight, bias = self.names.norm_tensors
        yield scope.tensor(name, f"{module}.{weight}", scope.model.hidden_size)
        if self.norm_bias:
            yield scope.tensor(f"{name}.bias", f"{module}.{bias}", scope.model.hidden_size)
