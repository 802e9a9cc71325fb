"""The residual add and RMSNorm in one pass: a program for each token."""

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
    total = tl.load(residual + at, real, 0.0).to(tl.float32)
    total += scale * tl.load(update + at, real, 0.0).to(tl.float32)
    # The norm is of the sum as it is stored, rounding included.
    stored = total.to(total_out.dtype.element_ty)
    tl.store(total_out + at, stored, real)
    x = stored.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + eps)
    tl.store(normed_out + at, x * tl.load(weight + columns, real, 0.0).to(tl.float32), real)


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, hidden = residual.shape
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    width = triton.next_power_of_2(hidden)
    warps = min(max(width // 512, 1), 16)
    _add_norm[(tokens,)](residual, update, weight, total, normed, scale, eps, hidden, width, num_warps=warps)
    return total, normed
