"""The decoder of Llama and Granite, as a function of its weights, its KV cache and one step's inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from hotseat_engine.models.spec import DType, ModelSpec, layout
from hotseat_kernels.interface import Kernels, Paging, Rotation

TORCH_DTYPES: dict[DType, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


@dataclass(frozen=True)
class Inputs:
    # Each int64 [tokens]: the token, its position in its sequence, and its row in the cache.
    tokens: Tensor
    positions: Tensor
    rows: Tensor
    # The tokens whose successors are wanted, as indices into the above.
    picks: Tensor
    paging: Paging


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    keys: Tensor
    values: Tensor


class Decoder:
    """Owns no memory: its weights and its cache are views of `memory`, which need not be mapped yet.

    The bytes after the weights are KV blocks, each [layers, 2, block_size, kv_heads, head_dim].
    """

    def __init__(self, spec: ModelSpec, memory: Tensor, block_size: int) -> None:
        self.spec = spec
        self.block_size = block_size
        self.block_stride = spec.layers * 2 * block_size
        image = layout(spec)
        tensors = {
            slot.name: memory.narrow(0, slot.offset, slot.size)
            .view(TORCH_DTYPES[slot.dtype])
            .view(slot.shape)
            for slot in image.slots
        }
        block_bytes = block_size * spec.kv_bytes_per_token
        cache = memory.narrow(0, image.size, (len(memory) - image.size) // block_bytes * block_bytes)
        self.cache = cache.view(TORCH_DTYPES[spec.dtype]).view(-1, spec.kv_heads, spec.head_dim)

        def dense(name: str) -> Linear:
            return Linear(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

        self._embedding = tensors["embedding.weight"]
        self._frequencies = tensors.get("rope.frequencies")
        self._layers = [
            Layer(
                attention_norm=tensors[f"layers.{i}.attention_norm.weight"],
                qkv=dense(f"layers.{i}.qkv"),
                out=dense(f"layers.{i}.out"),
                mlp_norm=tensors[f"layers.{i}.mlp_norm.weight"],
                gate_up=dense(f"layers.{i}.gate_up"),
                down=dense(f"layers.{i}.down"),
                keys=self.cache[2 * i * block_size :],
                values=self.cache[(2 * i + 1) * block_size :],
            )
            for i in range(spec.layers)
        ]
        self._norm = tensors["norm.weight"]
        self._head = dense("embedding" if spec.tied_embeddings else "head")

    def hidden(self, inputs: Inputs, kernels: Kernels) -> Tensor:
        """Writes the step's keys and values, and returns the picks' final states, [picks, hidden]."""
        spec, eps = self.spec, self.spec.norm_eps
        attend = kernels.attention(inputs.paging)
        rotation = self._rotation(inputs.positions)
        # `x` is the residual stream. Each update is added to it by the norm that follows.
        update, scale = embedding(inputs.tokens, self._embedding), spec.embedding_scale
        x = torch.zeros_like(update)
        for layer in self._layers:
            x, normed = kernels.add_norm(x, update, scale, layer.attention_norm, eps)
            queries = kernels.rope_write(layer.qkv(normed), rotation, layer.keys, layer.values, inputs.rows)
            attended = attend(queries, layer.keys, layer.values, spec.attention_scale)
            update, scale = layer.out(attended.flatten(1)), spec.residual_scale
            x, normed = kernels.add_norm(x, update, scale, layer.mlp_norm, eps)
            update = layer.down(kernels.gate(layer.gate_up(normed)))
        _, normed = kernels.add_norm(x, update, scale, self._norm, eps)
        return normed.index_select(0, inputs.picks)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        return logits if self.spec.logits_divisor == 1 else logits.div_(self.spec.logits_divisor)

    def _rotation(self, positions: Tensor) -> Rotation | None:
        if self.spec.rope is None or self._frequencies is None:
            return None
        angles = positions[:, None] * self._frequencies
        return angles.cos() * self.spec.rope.scale, angles.sin() * self.spec.rope.scale
