"""The gated RMS norm that ends a recurrent mixer. A program takes one group, or a few small ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.recurrence import GatedNorm


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    read: tl.tensor,
    entered: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    eps: tl.float32,
    ENTERED: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without `out` it only stores the `means` of squares. With both, it takes them in place of its own."""
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    real, group = (rows < count) & (dims < SIZE), rows % GROUPS
    at = rows.to(tl.int64) * SIZE + dims
    x = tl.load(read + at, real, 0.0).to(tl.float32)
    z = tl.load(
        entered + (rows // GROUPS + 1).to(tl.int64) * ENTERED + (group - GROUPS) * SIZE + dims, real, 0.0
    )
    gated = x * z.to(tl.float32) * tl.sigmoid(z.to(tl.float32))
    if means is not None and out is not None:
        mean = tl.load(means + rows, rows < count, 0.0)
    else:
        mean = tl.sum(gated * gated if GATE_FIRST else x * x, 1, keep_dims=True) / SIZE
    if out is None:
        tl.store(means + rows, mean, rows < count)
    else:
        scales = tl.load(weight + group * SIZE % WEIGHTS + dims, real, 0.0).to(tl.float32)
        tl.store(out + at, gated * tl.rsqrt(mean + eps) * scales, real)


def gated_norm(read: Tensor, entered: Tensor, norm: GatedNorm) -> Tensor:
    groups, width = read.shape[1] // norm.size, triton.next_power_of_2(norm.size)
    count, rows = len(read) * groups, max(1024 // width, 1)

    def launch(means: Tensor | None, out: Tensor | None) -> None:
        _gated_norm[(triton.cdiv(count, rows),)](
            read, entered, norm.weight, means, out, count, norm.eps,
            entered.shape[1], groups, norm.size, len(norm.weight), norm.gate_first, rows, width,
            num_warps=min(max(width // 512, 4), 16),
        )  # fmt: skip

    means, out = None, torch.empty_like(read)
    if norm.across_ranks:
        own = read.new_empty(len(read), groups, dtype=torch.float32)
        launch(own, None)
        means = norm.across_ranks(own)
    launch(means, out)
    return out
