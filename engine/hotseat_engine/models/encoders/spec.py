"""An encoder's sizes and tensors. The ranks divide its heads, its inner columns and its vocabulary."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from hotseat_engine.models.rope import Rope
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import ALL, Weight


class EncoderNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules."""

    # These lie outside the layers. A model without such a table has no name for it.
    embedding_norm: str
    positions: str = ""
    token_types: str = ""
    # These lie within a layer. `qkv` is three modules, or one that holds all three.
    qkv: tuple[str, ...]
    out: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


class EncoderLayer(msgspec.Struct, frozen=True):
    """What differs from one layer to the next."""

    rope: Rope | None = None
    # A token sees this many positions on either side. 0 means all of them.
    reach: int = 0


class Encoder(msgspec.Struct, frozen=True, kw_only=True):
    names: EncoderNames
    layers: tuple[EncoderLayer, ...]
    heads: int
    inner: int
    activation: Literal["exact_gelu", "gelu", "relu", "silu"]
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
        yield from self._norm(ends, "embedding_norm", names.embedding_norm)
        for index in range(len(self.layers)):
            yield from self._layer(Scope(model, f"layers.{index}.", naming.layer_prefix(index)), index)
        if self.pre_norm:
            yield from self._norm(ends, "norm", naming.norm)

    def divided(self) -> dict[str, int]:
        """The counts that the number of ranks must divide, by the words that an error uses for them."""
        return {"attention heads": self.heads, "MLP columns": self.inner}

    def numbers_per_token(self, model: CommonSpec) -> int:
        """An upper bound on the activations that a layer holds at once for each token."""
        return 12 * model.hidden_size + 4 * model.shard.count(self.inner)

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
        yield scope.tensor(name, f"{module}.weight", scope.model.hidden_size)
        if self.norm_bias:
            yield scope.tensor(f"{name}.bias", f"{module}.bias", scope.model.hidden_size)
