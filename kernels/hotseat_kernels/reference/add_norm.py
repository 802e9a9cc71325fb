"""RMSNorm, alone or with the residual add, in plain torch."""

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
