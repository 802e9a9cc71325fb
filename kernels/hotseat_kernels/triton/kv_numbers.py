"""Loads and stores the numbers of a KV cache, which has the activations' type or is fp8 (e4m3).

Triton has no fp8 type before sm_89, so kernels take such a cache as bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def launchable(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache


@triton.jit
def load_kv(at: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    x = tl.load(at, mask, 0)
    if x.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # In a float16's places the same fields mean a 256th of the number, for subnormals too.
            wide = x.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True)
            x = ((wide << 7) & 0xBF80).to(tl.float16, bitcast=True) * 256
    return x.to(DTYPE)


@triton.jit
def store_kv(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Takes float32. In fp8 it is rounded to the nearest, a tie to even, and saturates."""
    if at.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + (bits >> 20 & 1) + 0x7FFFF) >> 20) - (120 << 3)
        # The last bit of this sum is worth the least subnormal, so the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        x = tl.where(size < 0.015625, subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)
    tl.store(at, x, mask)
