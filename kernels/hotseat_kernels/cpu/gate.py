"""The activations, plain and gated. A task is a token."""

import math

from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.interface.feed_forward import Activation, Nonlinearity

# Abramowitz and Stegun's formula 26.2.17 gives the normal distribution's tail to within 7.5e-8.
_TAIL_SCALE, _TAIL_SERIES = 0.2316419, (0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
# A number takes as long as this many of a product.
_WORK = 8


def activate(x: Tensor, function: Nonlinearity) -> Tensor:
    _activate(_WORK * x.numel(), x, len(x), inner=x.shape[1], function=function)
    return x


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width = gate_up.shape
    out = gate_up.new_empty(tokens, width // 2)
    _gate(_WORK * tokens * width, gate_up, out, tokens, inner=width // 2, activation=activation)
    return out


@Kernel
def _activate(code: Code, x: Pointer, tokens: Value, *, inner: int, function: Nonlinearity) -> None:
    for token in code.tasks(tokens):
        for at, lanes in code.chunks(inner):
            own = x + token * inner + at
            own.store(_activated(own.load(lanes), function))


@Kernel
def _gate(
    code: Code, gate_up: Pointer, out: Pointer, tokens: Value, *, inner: int, activation: Activation
) -> None:
    for token in code.tasks(tokens):
        for at, lanes in code.chunks(inner):
            own = gate_up + token * (2 * inner) + at
            x, up = own.load(lanes), (own + inner).load(lanes)
            if isinstance(activation, str):
                x = _activated(x, activation)
            else:
                alpha, limit = activation
                x, up = x.at_most(limit), up.at_least(-limit).at_most(limit) + 1.0
                x *= (x * alpha).sigmoid()
            (out + token * inner + at).store(x * up)


def _activated(x: Value, function: Nonlinearity) -> Value:
    if function == "silu":
        return x * x.sigmoid()
    if function == "gelu":
        # (1 + tanh(y)) / 2 is sigmoid(2 * y).
        return x * ((x * x * x * 0.044715 + x) * math.sqrt(8 / math.pi)).sigmoid()
    if function == "relu":
        return x.at_least(0.0)
    # The exact GELU lies below ReLU by the size of x times the normal distribution's tail beyond that.
    size = x.abs()
    t = x.like(1.0) / (size * _TAIL_SCALE + 1.0)
    *others, series = (x.like(term / math.sqrt(math.tau)) for term in _TAIL_SERIES)
    for term in reversed(others):
        series = series * t + term
    return x.at_least(0.0) - size * t * series * (x * x * -0.5).exp()
