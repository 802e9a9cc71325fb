"""The gated activation. A task is a token."""

import math

from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface import Activation


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width = gate_up.shape
    out = gate_up.new_empty(tokens, width // 2)
    _gate(tokens * width, gate_up, out, tokens, inner=width // 2, activation=activation)
    return out


@Kernel
def _gate(
    code: Code, gate_up: Pointer, out: Pointer, tokens: Value, *, inner: int, activation: Activation
) -> None:
    for token in code.tasks(tokens):
        for at, lanes in code.chunks(inner):
            own = gate_up + token * (2 * inner) + at
            x, up = own.load(lanes), (own + inner).load(lanes)
            opening = x
            if activation == "gelu":
                # (1 + tanh(y)) / 2 is sigmoid(2 * y).
                opening = (x * x * x * 0.044715 + x) * math.sqrt(8 / math.pi)
            elif not isinstance(activation, str):
                alpha, limit = activation
                x, up = x.at_most(limit), up.at_least(-limit).at_most(limit) + 1.0
                opening = x * alpha
            (out + token * inner + at).store(x * opening.sigmoid() * up)
