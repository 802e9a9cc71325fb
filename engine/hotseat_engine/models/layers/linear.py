"""The linear maps at a model's two ends: the embedding and the head. The ranks divide both by token."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hotseat_engine.models.layers.adapted import lora_check
from hotseat_engine.models.layers.builder import Builder
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.reference.kernels import REFERENCE


class Embedding:
    def __init__(self, builder: Builder, name: str, scale: float) -> None:
        shard, weight = builder.model.shard, builder.tensor(name)
        self._weight, self._collectives = weight, builder.collectives
        # The first token that this rank holds, or None if it holds them all.
        self._first = shard.rank * len(weight) if shard.ranks > 1 else None
        # Gemma was trained with its scale rounded to the type of its weights.
        self._scale = torch.tensor(scale, dtype=weight.dtype).item()
        self._adapters = builder.adapters
        self._site = builder.adapters.sites.get(name) if builder.adapters else None

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self._rows(tokens)
        if self._adapters and self._site:
            self._adapters.updated(rows, tokens, self._site)
        return rows.mul_(self._scale)

    def checks(self, trials: Trials) -> Iterator[Check]:
        if self._site:
            yield lora_check(trials, self._site, one_hot=True)

    def _rows(self, tokens: Tensor) -> Tensor:
        if self._first is None:
            return embedding(tokens, self._weight)
        wanted = tokens - self._first
        held = wanted.clamp(0, len(self._weight) - 1)
        rows = embedding(held, self._weight).masked_fill_((held != wanted).unsqueeze(1), 0)
        return self._collectives.all_reduce(rows)


class Head:
    """Turns final hidden states into logits over the whole vocabulary, on every rank."""

    def __init__(self, builder: Builder) -> None:
        self._model, self._collectives = builder.model, builder.collectives
        self._linear = (
            builder.tied_linear("head", "embedding")
            if builder.model.tied_embeddings
            else builder.linear("head")
        )

    def __call__(self, hidden: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        model, logits = self._model, self._linear(hidden, kernels)
        if model.shard.ranks > 1:
            if not len(hidden):
                return logits.new_empty(0, model.vocab_size)
            logits = self._collectives.all_gather(logits).transpose(0, 1).flatten(1)
            logits = logits[:, : model.vocab_size].contiguous()
        if model.logits_divisor != 1:
            logits.div_(model.logits_divisor)
        return logits.div_(model.logits_cap).tanh_().mul_(model.logits_cap) if model.logits_cap else logits
