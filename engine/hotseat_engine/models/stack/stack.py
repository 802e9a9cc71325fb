"""A model's layers, from embeddings to final states."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_engine.models.block_plan import BlockPlan
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.feed_forward.layer import Feed
from hotseat_engine.models.layers.linear import Embedding, Tensors
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.attention.layer import AttentionLayer, Pages
from hotseat_engine.models.mixers.delta_net.layer import DeltaNetLayer
from hotseat_engine.models.spec import Attention, ModelSpec


@dataclass(frozen=True)
class StackLayer:
    mixer: AttentionLayer | DeltaNetLayer
    feed: Feed
    tensors: Tensors


class Stack:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        cache: Tensor,
        plan: BlockPlan,
        keys: dict[int, int],
        collectives: Collectives,
    ) -> None:
        """`keys` says where in a block those layers are whose KV it uses."""
        self.spec, self.tensors, self._collectives = spec, tensors, collectives
        self.layers = list(self._build(cache, plan, keys))
        if size := spec.layer_embedding_size:
            self._layer_embedding = Embedding(spec, tensors["layer_embedding"], size**0.5, collectives)

    def __call__(self, embedded: Tensor, step: Step) -> Tensor:
        """Writes the step's KV and states, and returns each token's final state."""
        spec, kernels, eps = self.spec, step.kernels, self.spec.norm_eps
        embeddings = self._embeddings(embedded, step) if spec.layer_embedding_size else None
        # `x` is the residual stream. Each update is added to it by the norm that follows.
        x, update, scale = torch.zeros_like(embedded), embedded, 1.0
        for index, layer in enumerate(self.layers):
            own = layer.tensors
            x, normed = kernels.add_norm(x, update, scale, own["mixer_norm"], eps)
            update, scale = self._collectives.all_reduce(layer.mixer(normed, step)), spec.residual_scale
            if spec.sandwich_norms:
                update = kernels.norm(update, own["after_mixer"], eps)
            x, normed = kernels.add_norm(x, update, scale, own["mlp_norm"], eps)
            update = layer.feed(x, normed, kernels)
            if spec.sandwich_norms:
                update = kernels.norm(update, own["after_feed"], eps)
            if embeddings is not None:
                x = x + update
                gate_up = torch.cat((kernels.linear(x, own["embedding_gate"]), embeddings[:, index]), dim=1)
                update = kernels.linear(kernels.gate(gate_up, spec.activation), own["embedding_out"])
                update = kernels.norm(update, own["after_embedding"], eps)
            if spec.layer_scalars:
                x, update = x * own["scalar"], update * own["scalar"]
        return kernels.add_norm(x, update, scale, self.tensors["norm"], eps)[1]

    def _embeddings(self, embedded: Tensor, step: Step) -> Tensor:
        """[tokens, layers, size]"""
        spec, shape = self.spec, (len(embedded), len(self.layers), -1)
        projected = step.kernels.linear(embedded, self.tensors["layer_projection"]).mul_(
            spec.hidden_size**-0.5
        )
        normed = step.kernels.norm(projected.view(shape), self.tensors["layer_norm"], spec.norm_eps)
        return normed.add_(self._layer_embedding(step.inputs.tokens).view(shape)).mul_(0.5**0.5)

    def _build(self, cache: Tensor, plan: BlockPlan, keys: dict[int, int]) -> Iterator[StackLayer]:
        spec, states = self.spec, 0
        frequencies = {rope: self.tensors[f"rope.{index}"] for index, rope in enumerate(spec.ropes)}
        for index, layer in enumerate(spec.layers):
            prefix, kind = f"layers.{index}.", layer.mixer
            own = {
                name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)
            }
            mixer: AttentionLayer | DeltaNetLayer
            if isinstance(kind, Attention):
                first_byte = keys[index if kind.reads is None else kind.reads]
                pages = Pages.of(cache, plan, first_byte, spec.shard.count(kind.kv_heads), kind.head_dim)
                turning = frequencies[kind.rope] if kind.rope else None
                mixer = AttentionLayer(kind, own, pages, turning, spec.norm_eps)
            else:
                assert plan.state is not None
                mixer, states = DeltaNetLayer(own, plan.state, states, cache, spec.norm_eps), states + 1
            yield StackLayer(mixer, Feed(spec, layer, own, self._collectives), own)
