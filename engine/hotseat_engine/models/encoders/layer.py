"""An encoder's forward pass over packed texts, for this rank's heads and inner columns."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hotseat_engine.models.encoders.spec import Encoder, EncoderLayer
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.layers.linear import Embedding
from hotseat_engine.models.layers.packed import PackedInputs, State
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.attention import PackedHeads
from hotseat_kernels.interface.kernels import Kernels


class EncoderStack:
    """BERT's layers or ModernBERT's, as a `Stack` of `pooling_model.py`."""

    def __init__(self, spec: Encoder, builder: Builder) -> None:
        self._spec, self._embed = spec, Embedding(builder, "embedding", 1.0)
        self._positions = builder.tensors.get("positions")
        self._types = builder.tensors.get("token_types")
        self._embedding_norm = builder.layer_norm("embedding_norm")
        kind = _PreNormLayer if spec.pre_norm else _PostNormLayer
        self.layers = [kind(spec, layer, builder.for_layer(index)) for index, layer in enumerate(spec.layers)]

    def embed(self, inputs: PackedInputs, kernels: Kernels) -> State:
        x = self._embed(inputs.tokens)
        if self._types is not None:
            # A tokenizer may mark a pair's second part for a model that has only one type.
            x += embedding(inputs.types.clamp(0, len(self._types) - 1), self._types)
        if self._positions is not None:
            x += embedding(self._position_rows(inputs), self._positions)
        x = self._embedding_norm(x, kernels)
        return (x, x) if self._spec.pre_norm else (x,)

    def hidden(self, state: State, kernels: Kernels) -> Tensor:
        return state[-1]

    def checks(self, trials: Trials) -> Iterator[Check]:
        yield from self._embedding_norm.checks(trials)
        for layer in self.layers:
            yield from layer.checks(trials)

    def _position_rows(self, inputs: PackedInputs) -> Tensor:
        if (padding := self._spec.padding) is None:
            return inputs.positions
        counted = (inputs.tokens != padding).long()
        earlier = counted.cumsum(0) - counted
        firsts = torch.arange(len(counted), device=counted.device) - inputs.positions
        return padding + counted * (1 + earlier - earlier.index_select(0, firsts))


class _Branches:
    """A layer's attention and its MLP. Each is summed over the ranks."""

    def __init__(self, spec: Encoder, layer: EncoderLayer, builder: Builder) -> None:
        model = builder.model
        heads, head_dim = model.shard.count(spec.heads), model.hidden_size // spec.heads
        self._spec, self._layer, self._inner = spec, layer, model.shard.count(spec.inner)
        self._heads = PackedHeads(heads, heads, head_dim, head_dim**-0.5)
        self._qkv, self._out = builder.linear("qkv"), builder.linear("out")
        self._up, self._down = builder.linear("up"), builder.linear("down")
        self._biases = builder.tensors.get("distance_biases")
        self._constants, self._all_reduce = builder.constants, builder.collectives.all_reduce

    def checks(self, trials: Trials) -> Iterator[Check]:
        rope, window = self._layer.rope, self._layer.window
        pairs = len(rope.frequencies) if rope else 0
        reach = len(self._spec.distance_buckets) // 2
        yield (
            "packed attention",
            partial(trials.packed_attention, self._heads, False, window, pairs, None, False, False, reach),
        )
        name, trial = ("gate", trials.gate) if self._spec.gated else ("activate", trials.activate)
        yield name, partial(trial, self._inner, self._spec.activation)

    def _attention(self, x: Tensor, inputs: PackedInputs, kernels: Kernels) -> Tensor:
        rope = self._layer.rope
        rotation = inputs.rotation(self._constants[rope.frequencies], rope.magnitude) if rope else None
        attend = inputs.attention(kernels, causal=False, window=self._layer.window)
        attended = attend(self._qkv(x, kernels), self._heads, rotation, biases=self._biases)
        return self._all_reduce(self._out(attended, kernels))

    def _mlp(self, x: Tensor, kernels: Kernels) -> Tensor:
        activate = kernels.gate if self._spec.gated else kernels.activate
        return self._all_reduce(self._down(activate(self._up(x, kernels), self._spec.activation), kernels))


class _PostNormLayer(_Branches):
    """x = norm(x + attention(x)), and then x = norm(x + mlp(x))."""

    def __init__(self, spec: Encoder, layer: EncoderLayer, builder: Builder) -> None:
        super().__init__(spec, layer, builder)
        self._attention_norm, self._mlp_norm = (
            builder.layer_norm("attention_norm"),
            builder.layer_norm("mlp_norm"),
        )

    def __call__(self, state: State, inputs: PackedInputs, kernels: Kernels) -> State:
        (x,) = state
        x = self._attention_norm.of_sum(x, self._attention(x, inputs, kernels), kernels)[1]
        return self._mlp_norm.of_sum(x, self._mlp(x, kernels), kernels)[1:]


class _PreNormLayer(_Branches):
    """x += attention(norm(x)), and then x += mlp(norm(x)).

    One kernel adds and takes the next norm. So the state is x and its norm for whatever follows the layer.
    """

    def __init__(self, spec: Encoder, layer: EncoderLayer, builder: Builder) -> None:
        super().__init__(spec, layer, builder)
        assert builder.layer is not None
        self._mlp_norm = builder.layer_norm("mlp_norm")
        if builder.layer + 1 < len(spec.layers):
            self._next_norm = builder.for_layer(builder.layer + 1).layer_norm("attention_norm")
        else:
            self._next_norm = builder.for_layer(None).layer_norm("norm")

    def __call__(self, state: State, inputs: PackedInputs, kernels: Kernels) -> State:
        x, normed = state
        x, normed = self._mlp_norm.of_sum(x, self._attention(normed, inputs, kernels), kernels)
        return self._next_norm.of_sum(x, self._mlp(normed, kernels), kernels)
