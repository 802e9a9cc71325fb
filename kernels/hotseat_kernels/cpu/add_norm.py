"""RMSNorm, alone or with the residual add. A task is a row."""

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel


def add_norm(
    residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total, out, (rows, size) = torch.empty_like(residual), torch.empty_like(residual), residual.shape
    _add_norm(rows * size, residual, update, weight, total, out, rows, size=size, scale=scale, eps=eps)
    return total, out


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, size = torch.empty_like(x), x.shape[-1]
    _add_norm(x.numel(), x, None, weight, x, out, x.numel() // size, size=size, scale=0.0, eps=eps)
    return out


@Kernel
def _add_norm(
    code: Code,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    total: Pointer,
    out: Pointer,
    rows: Value,
    *,
    size: int,
    scale: float,
    eps: float,
) -> None:
    for row in code.tasks(rows):
        first, squares = row * size, Variable(code.full(0.0))
        for at, lanes in code.chunks(size):
            here = first + at
            if update is not None:
                (total + here).store((update + here).load(lanes) * scale + (residual + here).load(lanes))
            # Load the sum again, so that the norm sees it rounded.
            x = (total + here).load(lanes)
            squares.now += (x * x).sum()
        factor = (squares.now / size + eps).rsqrt()
        for at, lanes in code.chunks(size):
            (out + first + at).store((total + first + at).load(lanes) * factor * (weight + at).load(lanes))
