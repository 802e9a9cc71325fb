"""The activations, plain and gated. A program takes one token and a run of its columns.

A product may also gate its own results, with `weight_rows` and `store_tile`.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.feed_forward import Activation, Nonlinearity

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
def _gated(
    x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
        x *= tl.sigmoid(ALPHA * x)
    else:
        x = _activated(x, ACTIVATION)
    return x * up


@triton.jit
def weight_rows(across: tl.tensor, outer: int, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The matrix's row for each column of a product's tile. With a gate, those of gate and up alternate.

    Columns past the end read the last row again, so that the product's loop needs no mask for them.
    """
    rows = tl.minimum(across * COLUMNS + tl.arange(0, COLUMNS), outer - 1)
    if ACTIVATION is not None:
        rows = rows % 2 * (outer // 2) + rows // 2
    return rows


@triton.jit
def store_tile(
    out: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    across: tl.tensor,
    outer: int,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Stores a product's tile in those of `rows` that are not negative. A gate halves its columns."""
    if ACTIVATION is not None:
        gates, ups = total.reshape(total.shape[0], total.shape[1] // 2, 2).split()
        total = _gated(gates, ups, ACTIVATION, ALPHA, LIMIT)
        outer //= 2
    columns = across * total.shape[1] + tl.arange(0, total.shape[1])
    at = out + rows.to(tl.int64)[:, None] * outer + columns[None, :]
    tl.store(at, total, (rows >= 0)[:, None] & (columns < outer)[None, :])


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
    tl.store(out + token * INNER + columns, _gated(x, up, ACTIVATION, ALPHA, LIMIT), real)


def constants(activation: Activation | None) -> tuple[str | None, float, float]:
    """A kernel's `ACTIVATION`, `ALPHA` and `LIMIT`."""
    return ("clamped_swiglu", *activation) if isinstance(activation, tuple) else (activation, 0.0, 0.0)


def activate(x: Tensor, function: Nonlinearity) -> Tensor:
    tokens, inner = x.shape
    _activate[(tokens, triton.cdiv(inner, _WIDTH))](x, inner, _WIDTH, function)
    return x


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, inner = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    _gate[(tokens, triton.cdiv(inner, _WIDTH))](gate_up, out, inner, _WIDTH, *constants(activation))
    return out
