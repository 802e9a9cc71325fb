"""RMSNorm, alone or in one pass with the residual add. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total_out: tl.tensor,
    normed_out: tl.tensor,
    scale: tl.float32,
    eps: tl.float32,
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
    x *= tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + eps)
    tl.store(normed_out + at, x * tl.load(weight + columns, real, 0.0).to(tl.float32), real)


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(residual)
    return total, _launch(residual, update, weight, total, scale, eps)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, None, weight, None, 0.0, eps)


def _launch(
    x: Tensor, update: Tensor | None, weight: Tensor, total: Tensor | None, scale: float, eps: float
) -> Tensor:
    hidden, normed = x.shape[-1], torch.empty_like(x)
    width = triton.next_power_of_2(hidden)
    warps = min(max(width // 512, 1), 16)
    _add_norm[(x.numel() // hidden,)](
        x, update, weight, total, normed, scale, eps, hidden, width, num_warps=warps
    )
    return normed
