"""The activations, plain and gated, in plain torch."""

from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from hotseat_kernels.interface.feed_forward import Activation, Nonlinearity


def activate(x: Tensor, function: Nonlinearity) -> Tensor:
    if function in ("gelu", "exact_gelu"):
        return gelu(x, approximate="tanh" if function == "gelu" else "none")
    return silu(x) if function == "silu" else relu(x)


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    if not isinstance(activation, str):
        alpha, limit = activation
        opened = silu(gates.clamp(max=limit).mul_(alpha), inplace=True).div_(alpha)
        return opened.mul_(ups.clamp(-limit, limit).add_(1))
    return activate(gates, activation).mul_(ups)
