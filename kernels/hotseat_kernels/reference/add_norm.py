"""RMSNorm and LayerNorm, alone or with the residual add, in plain torch."""

import torch
from torch import Tensor


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = torch.add(residual, update, alpha=scale)
    return total, norm(total, weight, eps)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype == x.dtype:
        return torch.rms_norm(x, weight.shape, weight, eps)
    return torch.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


def add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = residual + update
    return total, layer_norm(total, weight, bias, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return torch.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, eps).to(x.dtype)
