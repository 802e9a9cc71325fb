"""The gated activation, in plain torch."""

from torch import Tensor
from torch.nn.functional import gelu, silu

from hotseat_kernels.interface import Activation


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    if not isinstance(activation, str):
        alpha, limit = activation
        opened = silu(gates.clamp(max=limit).mul_(alpha), inplace=True).div_(alpha)
        return opened.mul_(ups.clamp(-limit, limit).add_(1))
    return (silu(gates) if activation == "silu" else gelu(gates, approximate="tanh")).mul_(ups)
