"""Expert products in plain torch, one expert after another.

It reads each expert's number of tokens on the host, so no CUDA graph can capture it.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from hotseat_kernels.interface import Activation, Product
from hotseat_kernels.reference.gate import gate
from hotseat_kernels.reference.linear import linear


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: Activation,
    linear: Product = linear,
    gate: Callable[[Tensor, Activation], Tensor] = gate,
) -> Tensor:
    tokens, top_k = chosen.shape
    ranked, order = chosen.flatten().sort()
    starts = torch.searchsorted(ranked, torch.arange(len(gate_up) + 1, device=x.device)).tolist()
    rows = x.index_select(0, order // top_k)
    ordered = torch.zeros_like(rows)
    for expert, (start, stop) in enumerate(pairwise(starts)):
        if start < stop:
            inner = gate(linear(rows[start:stop], gate_up[expert]), activation)
            ordered[start:stop] = linear(inner, down[expert])
    results = rows.index_copy_(0, order, ordered)
    return torch.bmm(shares.unsqueeze(1), results.view(tokens, top_k, -1)).squeeze(1)
