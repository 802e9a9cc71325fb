"""A decoder's layers over packed texts. Each text is whole in its step, so no KV outlives a layer."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from hotseat_engine.models.feed_forward.layer import build_feed_forward
from hotseat_engine.models.heads.spec import FEED_TOKENS
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.layers.linear import Embedding
from hotseat_engine.models.layers.norm import Norm
from hotseat_engine.models.layers.packed import PackedInputs, State
from hotseat_engine.models.mixers.attention.spec import Attention
from hotseat_engine.models.stack.spec import Layer, Sandwich
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.attention import PackedHeads
from hotseat_kernels.interface.kernels import Kernels


class PackedStack:
    """A `Stack` of `pooling_model.py`. Its state is the residual stream, and the update still to be added."""

    def __init__(self, layers: Sequence[Layer], builder: Builder, *, causal: bool) -> None:
        self._embed = Embedding(builder, "embedding", builder.model.embedding_scale)
        self._norm, self._residual_scale = builder.norm("norm"), builder.model.residual_scale
        self.layers = [_Layer(layer, builder.for_layer(index), causal) for index, layer in enumerate(layers)]

    def embed(self, inputs: PackedInputs, kernels: Kernels) -> State:
        x = self._embed(inputs.tokens)
        return x, torch.zeros_like(x)

    def hidden(self, state: State, kernels: Kernels) -> Tensor:
        x, update = state
        return self._norm.of_sum(x, update, self._residual_scale, kernels)[1]

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield self._norm.check_of_sum(trials)
        for layer in self.layers:
            yield from layer.checks(trials)


class _Layer:
    """Llama's layer, or Gemma's with a norm after each branch too."""

    def __init__(self, spec: Layer, builder: Builder, causal: bool) -> None:
        assert isinstance(spec.mixer, Attention)
        self._attention = _Attention(spec.mixer, builder, causal)
        self._feed_forward = build_feed_forward(spec.mlp, spec.experts, builder)
        self._mixer_norm, self._feed_norm = builder.norm("mixer_norm"), builder.norm("feed_norm")
        self._after_mixer, self._after_feed = (
            builder.norm(name) if isinstance(spec, Sandwich) else None
            for name in ("after_mixer", "after_feed")
        )
        self._scale, self._all_reduce = builder.model.residual_scale, builder.collectives.all_reduce

    def __call__(self, state: State, inputs: PackedInputs, kernels: Kernels) -> State:
        x, update = state
        x, normed = self._mixer_norm.of_sum(x, update, self._scale, kernels)
        update = self._summed(self._attention(normed, inputs, kernels), self._after_mixer, kernels)
        x, normed = self._feed_norm.of_sum(x, update, self._scale, kernels)
        parts = [self._feed_forward(part, kernels) for part in torch.split(normed, FEED_TOKENS)]
        return x, self._summed(torch.cat(parts) if parts[1:] else parts[0], self._after_feed, kernels)

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield self._attention.check(trials)
        yield from self._feed_forward.checks(trials)
        if self._after_mixer:
            yield self._after_mixer.check(trials)

    def _summed(self, term: Tensor, norm: Norm | None, kernels: Kernels) -> Tensor:
        update = self._all_reduce(term)
        return norm(update, kernels) if norm else update


class _Attention:
    def __init__(self, spec: Attention, builder: Builder, causal: bool) -> None:
        count = builder.model.shard.count
        self._spec, self._causal, self._constants = spec, causal, builder.constants
        self._heads = PackedHeads(
            count(spec.heads), count(spec.kv_heads), spec.head_dim, spec.scale, spec.cap
        )
        # In both directions, transformers counts the window without the token itself.
        self._window = spec.window + 1 if spec.window and not causal else spec.window
        self._qkv, self._out = builder.linear("qkv"), builder.linear("out")
        self._sinks = builder.tensor("sinks") if spec.sinks else None
        self._norms = builder.head_norms(spec.head_dim, values=spec.v_norm) if spec.qk_norm else None

    def __call__(self, x: Tensor, inputs: PackedInputs, kernels: Kernels) -> Tensor:
        rope = self._spec.rope
        rotation = inputs.rotation(self._constants[rope.frequencies], rope.magnitude) if rope else None
        attend = inputs.attention(kernels, causal=self._causal, window=self._window)
        return self._out(
            attend(self._qkv(x, kernels), self._heads, rotation, self._norms, self._sinks), kernels
        )

    def check(self, trials: Trials) -> Check:
        spec, norms = self._spec, self._norms.weights.dtype if self._norms else None
        pairs = len(spec.rope.frequencies) if spec.rope else 0
        settings = (self._heads, self._causal, self._window, pairs, norms, spec.sinks, spec.v_norm)
        return "packed attention", partial(trials.packed_attention, *settings)
