"""RMSNorm and LayerNorm, alone or with the residual add."""

import torch
from torch import Tensor

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable
from hotseat_kernels.cpu.launch import Kernel

# RMSNorm's task is a row. LayerNorm's rows are many and short, so its task is this many of them.
_RUN = 16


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


def add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total, out, (rows, size) = torch.empty_like(residual), torch.empty_like(residual), residual.shape
    _layer_norm(rows * size, residual, update, weight, bias, total, out, rows, size=size, eps=eps)
    return total, out


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out, size = torch.empty_like(x), x.shape[-1]
    _layer_norm(x.numel(), x, None, weight, bias, x, out, x.numel() // size, size=size, eps=eps)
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


@Kernel
def _layer_norm(
    code: Code,
    residual: Pointer,
    update: Pointer | None,
    weight: Pointer,
    bias: Pointer | None,
    total: Pointer,
    out: Pointer,
    rows: Value,
    *,
    size: int,
    eps: float,
) -> None:
    for run in code.tasks((rows + (_RUN - 1)) // _RUN):
        for row in code.range(run * _RUN, (run * _RUN + _RUN).at_most(rows)):
            first, summed, squares = row * size, Variable(code.full(0.0)), Variable(code.full(0.0))
            own = total + first
            for at, lanes in code.chunks(size):
                if update is not None:
                    (own + at).store((update + first + at).load(lanes) + (residual + first + at).load(lanes))
                summed.now += (own + at).load(lanes).sum()
            mean = summed.now / size
            for at, lanes in code.chunks(size):
                x = (own + at).load(lanes) - mean
                squares.now += (x * x).sum()
            factor = (squares.now / size + eps).rsqrt()
            for at, lanes in code.chunks(size):
                x = ((own + at).load(lanes) - mean) * factor * (weight + at).load(lanes)
                (out + first + at).store(x if bias is None else x + (bias + at).load(lanes))
