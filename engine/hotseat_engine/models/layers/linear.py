"""Matrix products, and the embedding and head, which the ranks divide by token."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.spec import ModelSpec
from hotseat_kernels.interface import Kernels
from hotseat_kernels.reference.kernels import REFERENCE

Tensors = Mapping[str, Tensor]


class Linear:
    def __init__(self, tensors: Tensors, name: str) -> None:
        self.weight, self._bias = tensors[name], tensors.get(f"{name}.bias")

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.linear(x, self.weight, self._bias)


class Embedding:
    def __init__(self, spec: ModelSpec, weight: Tensor, scale: float, collectives: Collectives) -> None:
        self._weight, self._collectives = weight, collectives
        self._first = spec.shard.rank * len(weight) if spec.shard.ranks > 1 else None
        # Gemma was trained with its scale rounded like its weights.
        self._scale = torch.tensor(scale, dtype=weight.dtype).item()

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._first is None:
            return embedding(tokens, self._weight).mul_(self._scale)
        wanted = tokens - self._first
        held = wanted.clamp(0, len(self._weight) - 1)
        rows = embedding(held, self._weight).masked_fill_((held != wanted).unsqueeze(1), 0)
        return self._collectives.all_reduce(rows).mul_(self._scale)


class Head:
    def __init__(self, spec: ModelSpec, tensors: Tensors, collectives: Collectives) -> None:
        self._spec, self._collectives = spec, collectives
        self._weight = tensors["embedding" if spec.tied_embeddings else "head"]

    def __call__(self, hidden: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        spec, logits = self._spec, kernels.linear(hidden, self._weight)
        if spec.shard.ranks > 1:
            if not len(hidden):
                return logits.new_empty(0, spec.vocab_size)
            logits = self._collectives.all_gather(logits).transpose(0, 1).flatten(1)
            logits = logits[:, : spec.vocab_size].contiguous()
        if spec.logits_divisor != 1:
            logits.div_(spec.logits_divisor)
        return logits.div_(spec.logits_cap).tanh_().mul_(spec.logits_cap) if spec.logits_cap else logits
