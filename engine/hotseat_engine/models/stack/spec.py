"""The kinds of layer. They differ in where their norms lie, and each takes any mixer."""

from collections.abc import Iterator
from typing import ClassVar

import msgspec

from hotseat_engine.models.feed_forward.spec import Experts, Mlp
from hotseat_engine.models.mixers import Mixer
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import Shard, Weight


class PreNormNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's modules, within a layer."""

    mixer_norm: str
    feed_norm: str


class PreNorm(msgspec.Struct, frozen=True, tag=True):
    """Llama's layer, with a norm before each branch. If it has both an MLP and experts, they are added."""

    # The layer's torch half, as "module:class".
    implementation: ClassVar[str] = "hotseat_engine.models.stack.pre_norm:PreNormLayer"

    names: PreNormNames
    mixer: Mixer
    mlp: Mlp | None
    experts: Experts | None = None

    def weights(self, scope: Scope) -> Iterator[Weight]:
        yield from self._branch_weights(scope)
        for name, module in self._norms().items():
            yield scope.norm(name, scope.model.hidden_size, module)

    def divided(self, shard: Shard) -> dict[str, int]:
        """The counts that the number of ranks must divide, by the words that an error uses for them."""
        counts = self.mixer.divided(shard)
        for feed_forward in self._feed_forwards():
            counts |= feed_forward.divided(shard)
        return counts

    def numbers_per_token(self, model: CommonSpec) -> int:
        """An upper bound on the activations that the layer holds at once for each token."""
        feed_forwards = sum(feed_forward.numbers_per_token(model) for feed_forward in self._feed_forwards())
        return 12 * max(model.hidden_size, self.mixer.width(model)) + feed_forwards

    def _feed_forwards(self) -> list[Mlp | Experts]:
        return [each for each in (self.mlp, self.experts) if each]

    def _branch_weights(self, scope: Scope) -> Iterator[Weight]:
        yield from self.mixer.weights(scope)
        for feed_forward in self._feed_forwards():
            yield from feed_forward.weights(scope)

    def _norms(self) -> dict[str, str]:
        """The checkpoint's module for each norm, by the norm's name in the image."""
        return {"mixer_norm": self.names.mixer_norm, "feed_norm": self.names.feed_norm}


class SandwichNames(PreNormNames, frozen=True, kw_only=True):
    after_mixer: str
    after_feed: str


class Sandwich(PreNorm, frozen=True):
    """The layer of Gemma 2 and 3, with a norm after each branch too."""

    implementation: ClassVar[str] = "hotseat_engine.models.stack.gemma:SandwichLayer"

    names: SandwichNames

    def _norms(self) -> dict[str, str]:
        return super()._norms() | {"after_mixer": self.names.after_mixer, "after_feed": self.names.after_feed}


class Gemma4Names(SandwichNames, frozen=True, kw_only=True):
    # This is a tensor.
    scalar: str
    # A layer with experts has three more norms, and two tensors of scales.
    after_mlp: str
    experts_norm: str
    after_experts: str
    router_norm: str
    expert_scales: str
    # A layer with an embedding of its own has these modules.
    embedding_gate: str
    embedding_out: str
    after_embedding: str


class Gemma4(Sandwich, frozen=True):
    """Gemma 4's layer. It ends by multiplying the residual stream by a stored number.

    Experts, if it has them, get norms of their own. It may have a third branch for `LayerEmbeddings`.
    """

    implementation: ClassVar[str] = "hotseat_engine.models.stack.gemma:Gemma4Layer"

    names: Gemma4Names
    embedding_size: int = 0

    def _branch_weights(self, scope: Scope) -> Iterator[Weight]:
        names, hidden = self.names, scope.model.hidden_size
        yield from super()._branch_weights(scope)
        if self.experts:
            yield scope.tensor("router_norm", names.router_norm, hidden)
            yield scope.tensor("expert_scales", names.expert_scales, self.experts.count)
        if size := self.embedding_size:
            yield from scope.replicated("embedding_gate", names.embedding_gate, size, hidden)
            yield from scope.replicated("embedding_out", names.embedding_out, hidden, size)
        yield scope.tensor("scalar", names.scalar, 1)

    def _norms(self) -> dict[str, str]:
        names, norms = self.names, super()._norms()
        if self.experts:
            norms["after_mlp"] = names.after_mlp
            norms["experts_norm"] = names.experts_norm
            norms["after_experts"] = names.after_experts
        if self.embedding_size:
            norms["after_embedding"] = names.after_embedding
        return norms


class LayerEmbeddings(msgspec.Struct, frozen=True, kw_only=True):
    """A second embedding of each token, from which every `Gemma4` layer takes `size` numbers of its own."""

    size: int
    # The checkpoint's modules.
    table: str
    projection: str
    norm: str

    def weights(self, scope: Scope, layers: int) -> Iterator[Weight]:
        width = layers * self.size
        yield scope.embedding("layer_embedding", f"{self.table}.weight", width)
        yield from scope.replicated("layer_projection", self.projection, width, scope.model.hidden_size)
        yield scope.norm("layer_norm", self.size, self.norm)


# Every kind of layer. msgspec needs them in one type to decode a `ModelSpec`.
Layer = PreNorm | Sandwich | Gemma4
