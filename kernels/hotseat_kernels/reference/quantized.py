"""The product with a quantized matrix, in plain torch. It unpacks a few rows at a time."""

import torch
from torch import Tensor

from hotseat_kernels.interface.linear import Quantized
from hotseat_kernels.reference.linear import linear

_UNPACK_AT_ONCE = 2**20
# The most memory that a product takes beyond its result and one copy of its input.
SCRATCH_BYTES = 16 * _UNPACK_AT_ONCE


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    # A part's result is bounded like its weights.
    out, step = x.new_empty(len(x), outputs), max(_UNPACK_AT_ONCE // max(inputs, len(x)), 1)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        out[:, rows] = linear(x, unpack(weight, rows).to(x.dtype), None if bias is None else bias[rows])
    return out


def unpack(weight: Quantized, rows: slice = slice(None)) -> Tensor:
    """Returns rows of one matrix in float32, with the columns as they are stored."""
    values = _values(weight, weight.codes[rows].view(torch.uint8))
    if weight.zeros is not None:
        values.sub_(_by_column(weight, weight.zeros[rows].float()))
    elif weight.encoding == "int4":
        values.sub_(8)
    scales = weight.scales[rows]
    scales = (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()
    if weight.row_scales is not None:
        scales = scales * weight.row_scales[rows].unsqueeze(1)
    return values.mul_(_by_column(weight, scales))


def _values(weight: Quantized, codes: Tensor) -> Tensor:
    if weight.per_byte == 1:
        return codes.view(torch.float8_e4m3fn if weight.encoding == "fp8" else torch.int8).float()
    codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)
    if weight.encoding == "int4":
        return codes.float()
    # With its sign and its other three bits in their places, an fp4 is a float16 that is 2 ** 14 too small.
    return (((codes & 8) << 3 | codes & 7).short() << 9).view(torch.float16).float().mul_(2**14)


def _by_column(weight: Quantized, by_group: Tensor) -> Tensor:
    if weight.column_groups is not None:
        return by_group.index_select(1, weight.column_groups)
    if by_group.shape[1] == 1:
        return by_group
    return by_group.unsqueeze(2).expand(-1, -1, weight.group).flatten(1)[:, : weight.shape[1]]
