"""Gives each product to the candidate that is fastest on this machine, for its shape and its rows."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from hotseat_kernels.cpu.choice import ByRows, choose
from hotseat_kernels.cpu.host import HAS_FLOAT16
from hotseat_kernels.cpu.language import QUAD
from hotseat_kernels.cpu.panels import COLUMNS
from hotseat_kernels.cpu.products import dots, outer, pairs, quantized
from hotseat_kernels.interface.linear import Product, Quantized
from hotseat_kernels.reference.linear import linear as reference_linear
from hotseat_kernels.reference.linear import widened_linear
from hotseat_kernels.reference.quantized import quantized_linear as reference_quantized_linear

_Weight = TypeVar("_Weight", Tensor, Quantized)

# A matrix with a shorter side is too small to repay the timing.
_LEAST_SIDE = 128
# Without `pairs.py`, `dots.py` is the usual candidate up to this many inputs, and then the last one found.
_FEW = 64
# A sample has about this many weights for one input, so that Python's share is small, and an eighth of them
# for many. It has at least this many rows, unless the matrix has fewer.
_SAMPLE_WEIGHTS, _SAMPLE_ROWS = 2**22, 256

_chosen: dict[Hashable, ByRows[Product[Any]]] = {}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    key = x.dtype, weight.dtype, weight.shape
    if (chosen := _chosen.get(key)) is None:
        found = candidates(x.dtype, weight)
        # Of floats, only bfloat16 is so slow in torch that a small matrix repays the compiling.
        small = found.get("dots", reference_linear) if x.dtype == torch.bfloat16 else found["torch"]
        chosen = _chosen[key] = _choose(x, weight, bias, weight.dtype, found, small)
    return chosen[x.shape[0]](x, weight, bias)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> Tensor:
    kind = weight.encoding, weight.scales.shape[1] > 1 and weight.group, weight.column_groups is None
    key = x.dtype, kind, weight.codes.shape
    if (chosen := _chosen.get(key)) is None:
        found = quantized_candidates(x.dtype, weight)
        chosen = _chosen[key] = _choose(x, weight, bias, kind, found, found.get("dots", found["torch"]))
    return chosen[x.shape[0]](x, weight, bias)


def candidates(dtype: torch.dtype, weight: Tensor) -> dict[str, Product[Tensor]]:
    """The products that can multiply inputs of this type by the matrix."""
    rows, width = weight.shape
    found: dict[str, Product[Tensor]] = {"torch": torch.nn.functional.linear}  # type: ignore[dict-item]
    if dtype != torch.float32:
        found["torch in float32"] = widened_linear
    if weight.dtype == dtype and pairs.can_read(weight):
        found["pairs"] = pairs.linear
    if weight.dtype == dtype and not width % (2 * QUAD) and (HAS_FLOAT16 or dtype != torch.float16):
        found |= _ours(rows, dots.linear, outer.linear)
    return found


def quantized_candidates(dtype: torch.dtype, weight: Quantized) -> dict[str, Product[Quantized]]:
    found: dict[str, Product[Quantized]] = {"torch": reference_quantized_linear}
    if quantized.can_read(weight):
        found |= _ours(weight.shape[0], quantized.dots_linear, quantized.outer_linear)
    return found


def _ours(rows: int, few: Product[_Weight], many: Product[_Weight]) -> dict[str, Product[_Weight]]:
    own = (("dots", few, dots.BLOCK), ("outer", many, COLUMNS))
    return {name: product for name, product, least in own if rows >= least}


def _choose(
    x: Tensor,
    weight: _Weight,
    bias: Tensor | None,
    kind: Hashable,
    found: Mapping[str, Product[_Weight]],
    small: Product[_Weight],
) -> ByRows[Product[_Weight]]:
    """`small` serves a matrix that is too small to time."""

    def usual(count: int) -> str:
        if "pairs" in found:
            return "pairs"
        return [*found][-1] if count > _FEW else "dots" if "dots" in found else "torch"

    rows, width = weight.shape
    if min(rows, width) < _LEAST_SIDE:
        return ByRows([small])
    shape = "product", x.dtype, kind, width.bit_length(), rows < _SAMPLE_ROWS
    chosen = choose(shape, found, usual, partial(_sample, x.dtype, weight))
    # This compiles now what a prefill would otherwise wait for.
    if found.get("outer") in chosen.chosen:
        head = None if bias is None else bias[:COLUMNS]
        found["outer"](x.new_zeros(1, width), _repeated(weight, COLUMNS), head)
    return chosen


def _sample(
    dtype: torch.dtype, weight: _Weight, product: Product[_Weight], count: int
) -> tuple[Callable[[], object], int]:
    rows, width = weight.shape
    if rows >= _SAMPLE_ROWS:
        rows = max(_SAMPLE_WEIGHTS // min(count, 8) // width // _SAMPLE_ROWS, 1) * _SAMPLE_ROWS
    return partial(product, torch.ones(count, width, dtype=dtype), _repeated(weight, rows)), rows


def _repeated(weight: _Weight, rows: int) -> _Weight:
    """A matrix of the same format, in which every row is the first."""

    def repeat(tensor: Tensor) -> Tensor:
        return tensor[:1].expand(rows, *tensor.shape[1:]).contiguous()

    return repeat(weight) if isinstance(weight, Tensor) else replace(weight, order=None).map(repeat)
