"""The gated activation: a program for each token and run of columns."""

import triton
import triton.language as tl
from torch import Tensor

_WIDTH = 1024


@triton.jit
def _gate(gate_up: tl.tensor, out: tl.tensor, INNER: tl.constexpr, WIDTH: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < INNER
    gates = gate_up + token * 2 * INNER + columns
    x = tl.load(gates, real, 0.0).to(tl.float32)
    up = tl.load(gates + INNER, real, 0.0).to(tl.float32)
    tl.store(out + token * INNER + columns, x * tl.sigmoid(x) * up, real)


def gate(gate_up: Tensor) -> Tensor:
    tokens, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    _gate[(tokens, triton.cdiv(inner, _WIDTH))](gate_up, out, inner, _WIDTH)
    return out
