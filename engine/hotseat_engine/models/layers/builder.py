"""Gives a layer's constructor its tensors, its linear layers and its cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from hotseat_engine.models.cache import BlockPlan
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.interface import FusedExperts, Linear, Product, Tensors, method_of
from hotseat_engine.models.layers.adapted import AdaptedLinear, SlotViews
from hotseat_engine.models.layers.norm import LayerNorm, Norm
from hotseat_engine.models.scope import CommonSpec
from hotseat_kernels.interface.attention import HeadNorms


@dataclass(frozen=True)
class LayerCache:
    """Where one layer's cache lies in the arena."""

    # All blocks, as [blocks, elements] in the dtype of the layer's `CacheSpec`.
    blocks: Tensor
    plan: BlockPlan
    # The layer's entry in `BlockPlan.places`.
    place: int


@dataclass(frozen=True)
class Builder:
    """The torch counterpart of `Scope`: it finds tensors by the names that a scope gave them.

    It also records every product that it builds, so that a format's kernels are checked without the help of
    the layers that use them. The builders of one model's layers share that list.
    """

    model: CommonSpec
    tensors: Tensors
    # The tensor that holds each of the mixers' tables of constants.
    constants: Mapping[tuple[float, ...], Tensor]
    collectives: Collectives
    # It is None for a model without slots for adapters, and for a drafter.
    adapters: SlotViews | None = None
    # The layer whose names this builder finds. None stands for the tensors outside the layers.
    layer: int | None = None
    products: list[Product] = field(default_factory=list)
    # True if the model has a vision tower, so its steps may hold images.
    takes_images: bool = False

    def for_layer(self, layer: int | None) -> "Builder":
        return replace(self, layer=layer)

    def tensor(self, name: str) -> Tensor:
        return self.tensors[self._named(name)]

    def norm(self, name: str) -> Norm:
        return Norm(self.tensor(name), self.model.norm_eps)

    def layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            self.tensor(name), self.tensors.get(self._named(f"{name}.bias")), self.model.norm_eps
        )

    def head_norms(self, head_dim: int, *, values: bool) -> HeadNorms:
        return HeadNorms(self.tensor("head_norms").view(-1, head_dim), self.model.norm_eps, values)

    def linear(self, name: str) -> Linear:
        bias = self.tensors.get(self._named(f"{name}.bias"))
        linear = method_of(self.model.format).linear(self.tensors, self._named(name), bias)
        return self._built(linear, name)

    def tied_linear(self, name: str, embedding: str) -> Linear:
        """The product by an embedding's table, which is dense whatever the model's format is."""
        return self._built(method_of(Dense()).linear(self.tensors, self._named(embedding), None), name)

    def experts(self, gate_up: str, down: str, top_k: int) -> FusedExperts:
        experts = method_of(self.model.format).experts(
            self.tensors, self._named(gate_up), self._named(down), top_k, self.model.activation
        )
        self.products.append(experts)
        return experts

    def _built(self, linear: Linear, name: str) -> Linear:
        if self.adapters:
            linear = AdaptedLinear(linear, self.adapters, self.adapters.sites[self._named(name)])
        self.products.append(linear)
        return linear

    def _named(self, name: str) -> str:
        return name if self.layer is None else f"layers.{self.layer}.{name}"
