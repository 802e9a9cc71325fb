"""Turns quantized codes and scales into floats, in registers.

It places bits instead of converting types, because sm_80 has no fp8 and converts integers slowly. The placed
bits read as a number that is too small by a power of two, often a subnormal, and one product puts that right.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def unit(encoding: str, half: tl.dtype) -> float:
    """What `values` makes of a code that stands for 1."""
    if encoding == "int4":
        # bfloat16 has no factor large enough to restore the whole value.
        return 0.25
    # Large codes have small scales, which would lose their digits as subnormals of float16.
    return 2.0**-8 if half == tl.float16 and encoding != "fp4" else 1.0


@triton.jit
def values(codes: tl.tensor, ENCODING: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Unpacks [rows, bytes] exactly, to a 16-bit type."""
    UNIT: tl.constexpr = unit(ENCODING, TYPE)
    FRACTION: tl.constexpr = TYPE.fp_mantissa_width
    if ENCODING == "int8":
        numbers = codes.to(tl.int8, bitcast=True).to(tl.float32).to(TYPE) * tl.full([], UNIT, TYPE)
    elif ENCODING == "fp8":
        numbers = _fp8(codes, TYPE, UNIT)
    else:
        # Each half of the byte gets 16 bits of one register, as the matrix instructions take a pair.
        wide = codes.to(tl.uint32)
        if ENCODING == "int4":
            pairs = wide * (0x1001 << (FRACTION - 3)) & 0x10001 * (0xF << (FRACTION - 3))
            factor = tl.full([], 2.0 ** (TYPE.exponent_bias + 2) * UNIT, TYPE)
        else:
            sizes = wide * (0x1001 << (FRACTION - 1)) & 0x10001 * (0x7 << (FRACTION - 1))
            pairs = sizes | wide * (0x1001 << 12) & 0x80008000
            factor = tl.full([], 2.0 ** (TYPE.exponent_bias - 1), TYPE)
        halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
        numbers = halves.to(TYPE, bitcast=True) * factor
    return numbers


@triton.jit
def scales(stored: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    if E4M3:
        wide = _fp8(stored, tl.float16, 1.0).to(tl.float32)
    elif stored.dtype == tl.uint8:
        wide = (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    else:
        wide = stored.to(tl.float32)
    return wide


@triton.jit
def _fp8(codes: tl.tensor, TYPE: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    FRACTION: tl.constexpr = TYPE.fp_mantissa_width
    if cuda_capability_geq(8, 9):
        numbers = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(TYPE)
        numbers *= tl.full([], UNIT, TYPE)
    else:
        # Extending the sign copies it to the top bit.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True) << (FRACTION - 3)
        bits &= 0x8000 | (0x7F << (FRACTION - 3))
        numbers = bits.to(TYPE, bitcast=True) * tl.full([], 2.0 ** (TYPE.exponent_bias - 7) * UNIT, TYPE)
    return numbers
