"""The activations, plain and gated. A program takes one token and a run of its columns."""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation, Nonlinearity

_WIDTH = 1024


@triton.jit
def _activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "gelu":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y, and the constant is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "exact_gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    return x


@triton.jit
def _activate(x: tl.tensor, INNER: tl.constexpr, WIDTH: tl.constexpr, FUNCTION: tl.constexpr) -> None:
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at, real = x + tl.program_id(0).to(tl.int64) * INNER + columns, columns < INNER
    tl.store(at, _activated(tl.load(at, real, 0.0).to(tl.float32), FUNCTION), real)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < INNER
    gates = gate_up + token * 2 * INNER + columns
    x = tl.load(gates, real, 0.0).to(tl.float32)
    up = tl.load(gates + INNER, real, 0.0).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
        x *= tl.sigmoid(ALPHA * x)
    else:
        x = _activated(x, ACTIVATION)
    tl.store(out + token * INNER + columns, x * up, real)


def activate(x: Tensor, function: Nonlinearity) -> Tensor:
    tokens, inner = x.shape
    _activate[(tokens, triton.cdiv(inner, _WIDTH))](x, inner, _WIDTH, function)
    return x


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    constants = (activation, 0.0, 0.0) if isinstance(activation, str) else ("clamped_swiglu", *activation)
    _gate[(tokens, triton.cdiv(inner, _WIDTH))](gate_up, out, inner, _WIDTH, *constants)
    return out
