"""The matrix product, in plain torch."""

import torch
from torch import Tensor

# Without bfloat16 instructions, each further row of a product takes a CPU as long as the first. So a product
# of many rows converts its weights to float32, a part at a time.
_CPU_HAS_BFLOAT16: bool = torch.ops.mkldnn._is_mkldnn_bf16_supported()
_WIDEN_FROM_ROWS, _WIDEN_AT_ONCE = 8, 2**20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _CPU_HAS_BFLOAT16 or not x.is_cpu or x.dtype != torch.bfloat16 or len(x) < _WIDEN_FROM_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    return widened_linear(x, weight, bias)


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The product in float32, rounded to the inputs' type."""
    wide, out = x.float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(_WIDEN_AT_ONCE // weight.shape[1], 1)
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        added = None if bias is None else bias[rows].float()
        out[..., rows] = torch.nn.functional.linear(wide, weight[rows].float(), added)
    return out
