"""RMSNorm and LayerNorm, alone or in one pass with the residual add. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total_out: tl.tensor,
    normed_out: tl.tensor,
    scale: tl.float32,
    eps: tl.float32,
    CENTERED: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    real = columns < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    x = tl.load(residual + at, real, 0.0).to(tl.float32)
    if update is not None:
        # The norm is taken of the rounded sum, as it is stored.
        total = (x + scale * tl.load(update + at, real, 0.0).to(tl.float32)).to(total_out.dtype.element_ty)
        tl.store(total_out + at, total, real)
        x = total.to(tl.float32)
    if CENTERED:
        x = tl.where(real, x - tl.sum(x, 0) / HIDDEN, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + eps)
    x *= tl.load(weight + columns, real, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, real, 0.0).to(tl.float32)
    tl.store(normed_out + at, x, real)


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(residual)
    return total, _launch(residual, update, weight, None, total, scale, eps, centered=False)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, None, weight, None, None, 0.0, eps, centered=False)


def add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(residual)
    return total, _launch(residual, update, weight, bias, total, 1.0, eps, centered=True)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _launch(x, None, weight, bias, None, 0.0, eps, centered=True)


def _launch(
    x: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    total: Tensor | None,
    scale: float,
    eps: float,
    *,
    centered: bool,
) -> Tensor:
    hidden, normed = x.shape[-1], torch.empty_like(x)
    width = triton.next_power_of_2(hidden)
    warps = min(max(width // 512, 1), 16)
    _add_norm[(x.numel() // hidden,)](
        x, update, weight, bias, total, normed, scale, eps, centered, hidden, width, num_warps=warps
    )
    return normed
