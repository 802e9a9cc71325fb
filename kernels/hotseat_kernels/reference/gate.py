"""The gated activation, in plain torch."""

from torch import Tensor
from torch.nn.functional import gelu, silu

from hotseat_kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    if activation == "clamped_swiglu":
        opened = silu(gates.clamp(max=SWIGLU_LIMIT).mul_(SWIGLU_ALPHA), inplace=True).div_(SWIGLU_ALPHA)
        return opened.mul_(ups.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT).add_(1))
    return (silu(gates) if activation == "silu" else gelu(gates, approximate="tanh")).mul_(ups)
