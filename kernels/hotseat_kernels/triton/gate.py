"""The gated activation. A program takes one token and a run of its columns."""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation

_WIDTH = 1024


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
    opening = x
    if ACTIVATION == "gelu":
        # (1 + tanh(y)) / 2 is the sigmoid of 2y, and the constant is 2 * sqrt(2 / pi).
        opening = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
        opening = ALPHA * x
    tl.store(out + token * INNER + columns, x * tl.sigmoid(opening) * up, real)


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    constants = (activation, 0.0, 0.0) if isinstance(activation, str) else ("clamped_swiglu", *activation)
    _gate[(tokens, triton.cdiv(inner, _WIDTH))](gate_up, out, inner, _WIDTH, *constants)
    return out
