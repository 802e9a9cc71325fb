"""Pools each text's hidden states, and runs the head's stages on the result, in float32."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hotseat_engine.models.heads.spec import (
    Function,
    LayerNorm,
    Mode,
    Normalize,
    Pooler,
    Projection,
    Stage,
    TokenLogits,
)
from hotseat_engine.models.layers.builder import Builder
from hotseat_engine.models.layers.packed import PackedInputs

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "exact_gelu": functional.gelu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class PoolingHead:
    def __init__(self, spec: Pooler, builder: Builder) -> None:
        self._spec, self._model, self._tensors = spec, builder.model, builder.tensors

    def __call__(self, hidden: Tensor, inputs: PackedInputs) -> Tensor:
        """Maps [tokens, hidden] to float32 [texts, width]."""
        x = torch.cat([_pooled(mode, hidden, inputs) for mode in self._spec.modes], 1)
        for index, stage in enumerate(self._spec.stages):
            x = self._stage(stage, f"pooler.{index}", x)
        return x

    def _stage(self, stage: Stage, name: str, x: Tensor) -> Tensor:
        if isinstance(stage, Normalize):
            return functional.normalize(x)
        weight, bias = self._tensors[name], self._tensors.get(f"{name}.bias")
        match stage:
            case Projection():
                return _FUNCTIONS[stage.activation](functional.linear(x, weight, bias))
            case LayerNorm():
                return functional.layer_norm(x, weight.shape, weight, bias, stage.eps)
            case TokenLogits():
                logits = functional.linear(x, weight) / self._model.logits_divisor
                if cap := self._model.logits_cap:
                    logits = cap * (logits / cap).tanh()
                return logits if stage.no is None else logits[:, :1] - logits[:, 1:]


def _pooled(mode: Mode, hidden: Tensor, inputs: PackedInputs) -> Tensor:
    starts, lasts = inputs.starts[:-1], inputs.starts[1:] - 1
    # A text's last token is pooled even if its prompt is all that it has.
    firsts = torch.minimum(starts + inputs.unpooled, lasts)
    if mode in ("cls", "lasttoken"):
        return hidden.index_select(0, firsts if mode == "cls" else lasts).float()
    rows = torch.arange(len(hidden), device=hidden.device)
    pooled = rows >= firsts.repeat_interleave(inputs.starts.diff(), output_size=len(rows))
    # A bag adds its rows in order. On a GPU, `index_add` would add them in another order each time.
    bags = partial(functional.embedding_bag, rows, offsets=starts)
    if mode == "max":
        return bags(hidden.float().where(pooled[:, None], -math.inf), mode="max")
    shares = (pooled * (inputs.positions + 1) if mode == "weightedmean" else pooled).float()
    totals = bags(shares[:, None], mode="sum")
    sums = bags(hidden.float(), mode="sum", per_sample_weights=shares)
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
