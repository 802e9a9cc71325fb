"""The layers of the Gemma families, which have a norm after each branch as well as before it."""

from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.models.feed_forward.layer import ExpertsLayer
from hotseat_engine.models.feed_forward.spec import Experts
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.linear import Embedding
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.stack.pre_norm import PreNormLayer, ResidualStream
from hotseat_engine.models.stack.spec import Gemma4, Sandwich
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels


class SandwichLayer(PreNormLayer):
    """x += norm(mixer(norm(x))), and then x += norm(feed_forward(norm(x)))."""

    def __init__(self, spec: Sandwich, builder: Builder, cache: LayerCache) -> None:
        super().__init__(spec, builder, cache)
        self._after_mixer, self._after_feed = builder.norm("after_mixer"), builder.norm("after_feed")

    def __call__(self, x: ResidualStream, step: Step) -> None:
        kernels = step.kernels
        x.add(self._after_mixer(self._all_reduce(self._mixer(x.normed(self._mixer_norm), step)), kernels))
        x.add(self._after_feed(self._feed(x, kernels), kernels))

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield self._after_mixer.check(trials)
        yield from super().checks(trials, max_model_len)

    def _feed(self, x: ResidualStream, kernels: Kernels) -> Tensor:
        return self._all_reduce(self._feed_forward(x.normed(self._feed_norm), kernels))


class Gemma4Layer(SandwichLayer):
    """A sandwich layer, then x += the layer's own embedding if it has one, and then x *= scalar."""

    def __init__(self, spec: Gemma4, builder: Builder, cache: LayerCache) -> None:
        # The experts have norms of their own, so they are not part of the sandwich's feed-forward.
        super().__init__(replace(spec, experts=None), builder, cache)
        self._experts = _NormedExperts(spec.experts, builder) if spec.experts else None
        self._embedding = _LayerEmbedding(spec.embedding_size, builder) if spec.embedding_size else None
        self._scalar = builder.tensor("scalar")

    def __call__(self, x: ResidualStream, step: Step) -> None:
        super().__call__(x, step)
        if self._embedding:
            x.add(self._embedding(x.summed(), x.embedded, step))
        x.multiply(self._scalar)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield from super().checks(trials, max_model_len)
        if self._experts:
            yield from self._experts.checks(trials)
        if self._embedding:
            yield from self._embedding.checks(trials)

    def _feed(self, x: ResidualStream, kernels: Kernels) -> Tensor:
        dense = super()._feed(x, kernels)
        return self._experts(x.value, dense, kernels) if self._experts else dense


class _NormedExperts:
    """Experts beside an MLP. They read the residual stream through norms of their own."""

    def __init__(self, spec: Experts, builder: Builder) -> None:
        self._experts = ExpertsLayer(spec, builder, builder.tensor("expert_scales"))
        self._router_norm, self._experts_norm = builder.norm("router_norm"), builder.norm("experts_norm")
        self._after_mlp, self._after_experts = builder.norm("after_mlp"), builder.norm("after_experts")
        self._all_reduce = builder.collectives.all_reduce

    def __call__(self, x: Tensor, dense: Tensor, kernels: Kernels) -> Tensor:
        """Returns norm(dense) + norm(experts(norm(x))), where `dense` is the MLP's output."""
        router_input = self._router_norm(x, kernels).mul_(x.shape[1] ** -0.5)
        sparse = self._all_reduce(self._experts.routed(self._experts_norm(x, kernels), router_input, kernels))
        return self._after_mlp(dense, kernels).add_(self._after_experts(sparse, kernels))

    def checks(self, trials: Trials) -> Iterator[Check]:
        return self._experts.checks(trials)


class _LayerEmbedding:
    """The branch that gates a layer's own embedding of each token by the residual stream."""

    def __init__(self, size: int, builder: Builder) -> None:
        self._size, self._layer, self._activation = size, builder.layer, builder.model.activation
        self._gate, self._out = builder.linear("embedding_gate"), builder.linear("embedding_out")
        self._after = builder.norm("after_embedding")
        # All layers share these, and the first layer applies them for the rest.
        shared = builder.for_layer(None)
        self._table = Embedding(shared, "layer_embedding", size**0.5)
        self._projection, self._norm = shared.linear("layer_projection"), shared.norm("layer_norm")

    def __call__(self, x: Tensor, embedded: Tensor, step: Step) -> Tensor:
        kernels = step.kernels
        own = step.once("layer embeddings", partial(self._of_all_layers, embedded))[:, self._layer]
        gated = kernels.gate(torch.cat((self._gate(x, kernels), own), dim=1), self._activation)
        return self._after(self._out(gated, kernels), kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield self._norm.check(trials)
        yield "gate", partial(trials.gate, self._size, self._activation)

    def _of_all_layers(self, embedded: Tensor, step: Step) -> Tensor:
        """Returns [tokens, layers, size]: a projection of the first embedding, plus the second embedding."""
        shape = (len(embedded), -1, self._size)
        projected = self._projection(embedded, step.kernels).mul_(embedded.shape[1] ** -0.5)
        normed = self._norm(projected.view(shape), step.kernels)
        return normed.add_(self._table(step.inputs.tokens).view(shape)).mul_(0.5**0.5)
