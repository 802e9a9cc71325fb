"""The gated RMS norm that ends a recurrent mixer, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from hotseat_kernels.interface.recurrence import GatedNorm


def gated_norm(read: Tensor, entered: Tensor, norm: GatedNorm) -> Tensor:
    x = read.float()
    gated = silu(entered[:, -read.shape[1] :].float()).mul_(x)
    means = torch.unflatten(gated if norm.gate_first else x, 1, (-1, norm.size)).square().mean(2)
    if norm.across_ranks:
        means = norm.across_ranks(means)
    torch.unflatten(gated, 1, (-1, norm.size)).mul_(means.add_(norm.eps).rsqrt_().unsqueeze(2))
    gated.view(-1, len(norm.weight)).mul_(norm.weight)
    return gated.to(read.dtype)
