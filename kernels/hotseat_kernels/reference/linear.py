"""The matrix product, in plain torch."""

import torch
from torch import Tensor

# Without bfloat16 instructions, each further row of a product takes a CPU as long as the first. So a product
# of many rows converts its weights to float32, a part at a time.
CPU_HAS_BFLOAT16: bool = torch.ops.mkldnn._is_mkldnn_bf16_supported()
_WIDEN_FROM_ROWS, _WIDEN_AT_ONCE = 8, 2**20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if CPU_HAS_BFLOAT16 or not x.is_cpu or x.dtype != torch.bfloat16 or len(x) < _WIDEN_FROM_ROWS:
        return torch.nn.functional.linear(x, weight, bias)
    wide, parts = x.float(), torch.split(weight, max(_WIDEN_AT_ONCE // weight.shape[1], 1))
    product = torch.cat([wide @ part.float().T for part in parts], dim=-1)
    return (product if bias is None else product.add_(bias)).to(x.dtype)
