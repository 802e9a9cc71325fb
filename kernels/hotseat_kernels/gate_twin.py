"""The gated activation, in plain torch."""

from torch import Tensor
from torch.nn.functional import silu


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=1)
    return silu(gates).mul_(ups)
