"""The residual add and RMSNorm, in plain torch."""

import torch
from torch import Tensor


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = torch.add(residual, update, alpha=scale)
    return total, torch.rms_norm(total, weight.shape, weight, eps)
