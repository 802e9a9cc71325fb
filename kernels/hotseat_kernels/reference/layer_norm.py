"""LayerNorm, alone or with the residual add, in plain torch."""

import torch
from torch import Tensor


def add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = residual + update
    return total, layer_norm(total, weight, bias, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return torch.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, eps).to(x.dtype)
