"""Expert products in plain torch, one expert after another.

It reads each expert's number of tokens on the host, so no CUDA graph can capture it.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Activation, Choices, ExpertBiases, SharedExpert
from hotseat_kernels.interface.linear import Matrix, Product, Quantized
from hotseat_kernels.reference.gate import gate
from hotseat_kernels.reference.linear import linear
from hotseat_kernels.reference.quantized import quantized_linear


def experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    choices: Choices,
    activation: Activation,
    biases: ExpertBiases | None = None,
    shared: SharedExpert | None = None,
    linear: Product[Tensor] = linear,
    quantized_linear: Product[Quantized] = quantized_linear,
    gate: Callable[[Tensor, Activation], Tensor] = gate,
) -> Tensor:
    def product(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return linear(x, weight, bias) if isinstance(weight, Tensor) else quantized_linear(x, weight, bias)

    tokens, top_k = choices.experts.shape
    ranked, order = choices.experts.flatten().sort()
    starts = torch.searchsorted(ranked, torch.arange(gate_up.shape[0] + 1, device=x.device)).tolist()
    rows = x.index_select(0, order // top_k)
    ordered = torch.zeros_like(rows)
    for expert, (start, stop) in enumerate(pairwise(starts)):
        if start < stop:
            first, second = (bias[expert] for bias in biases) if biases else (None, None)
            inner = gate(product(rows[start:stop], gate_up[expert], first), activation)
            ordered[start:stop] = product(inner, down[expert], second)
    results = rows.index_copy_(0, order, ordered)
    out = torch.bmm(choices.shares.to(x.dtype).unsqueeze(1), results.view(tokens, top_k, -1)).squeeze(1)
    if shared:
        out += shared.result if shared.gate is None else shared.result * shared.gate.sigmoid()
    return out
