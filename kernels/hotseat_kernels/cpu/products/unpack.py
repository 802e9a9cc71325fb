"""Turns quantized codes and scales into vectors, with as few instructions as each encoding allows.

Nothing is moved between lanes, and nothing is shifted that can stay. The product makes up for both when it
prepares its inputs, which it does once for all rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from hotseat_kernels.cpu.host import FAST_SUBNORMALS
from hotseat_kernels.cpu.language import BYTE, FLOAT, HALF_WORD, WORD, Code, Pointer, Value
from hotseat_kernels.interface.linear import Encoding


class Unpacker(NamedTuple):
    """Reads codes so that each lane holds a run of columns, one for each of `factors`."""

    # Given the codes, the number of lanes and a place in the run, returns each lane's column at that place.
    column: Callable[[Pointer, int, int], Value]
    # A column times its factor and times `rest` is the code's value.
    factors: tuple[float, ...]
    rest: float = 1.0
    per_byte: int = 1


def unpacker(encoding: Encoding) -> Unpacker:
    if encoding == "int4":
        return Unpacker(_int4, (1.0, 2.0**-4, 2.0**-8, 2.0**-12) * 2, per_byte=2)
    if encoding == "fp4":
        return Unpacker(_fp4, (2.0**14,) * 4, per_byte=2)
    if encoding == "int8":
        return Unpacker(lambda codes, lanes, _: integers(codes, lanes, signed=True), (1.0,))
    # The factor is split so that neither the inputs overflow nor the products underflow.
    return Unpacker(_fp8_in_place, (2.0**60,) * 4, 2.0**60) if FAST_SUBNORMALS else Unpacker(_fp8, (2.0**8,))


def integers(stored: Pointer, lanes: int, *, signed: bool) -> Value:
    """Loads integers of one byte."""
    convert = stored.code.builder.sitofp if signed else stored.code.builder.uitofp
    return Value(stored.code, convert(stored.read(ir.VectorType(BYTE, lanes)), ir.VectorType(FLOAT, lanes)))


def scales(stored: Pointer, lanes: int) -> Value:
    code, words = stored.code, ir.VectorType(WORD, lanes)
    if stored.dtype == torch.uint8:
        exponents = code.builder.zext(stored.read(ir.VectorType(BYTE, lanes)), words)
        return _float32(code, code.builder.shl(exponents, words(23)))
    return stored.load(lanes)


def to_int16(columns: list[Value]) -> tuple[list[Value], list[Value], Value]:
    """Rounds the 8 columns of each lane to 15 bits of their largest, for `int4_dot`.

    Returns them packed in 4 vectors, the whole numbers as floats, and what 1 stands for in each lane.
    """
    code, words = columns[0].code, ir.VectorType(WORD, columns[0].value.type.count)
    builder, largest = code.builder, columns[0].like(2.0**-100)
    for column in columns:
        largest = largest.at_least(column).at_least(column * -1.0)
    # A power of two keeps a bfloat16 exact unless it is 128 times smaller than its neighbour.
    unit = _float32(code, builder.and_(builder.bitcast(largest.value, words), words(0xFF << 23))) * 2.0**-14
    # The last bit of such a sum is worth 1, so the addition does the rounding.
    shift, inverse = 1.5 * 2**23, unit.like(1.0) / unit
    sums = [column * inverse + shift for column in columns]
    bits = [builder.bitcast(each.value, words) for each in sums]
    packed = [
        _float32(code, builder.or_(builder.and_(low, words(0xFFFF)), builder.shl(high, words(16))))
        for low, high in zip(bits[:4], bits[4:], strict=True)
    ]
    return packed, [each - shift for each in sums], unit


def int4_dot(codes: Pointer, packed: Pointer, lanes: int) -> Value:
    """The sum over each lane's 8 codes times their inputs. Integers fit twice as many in a vector."""
    builder, halves = codes.code.builder, ir.VectorType(HALF_WORD, 2 * lanes)
    wide, words = ir.VectorType(WORD, 2 * lanes), ir.VectorType(WORD, lanes)
    read, total = codes.read(halves), words(0)
    for place in range(4):
        own = builder.and_(builder.lshr(read, halves(4 * place)), halves(15))
        products = builder.mul(
            builder.sext(own, wide), builder.sext((packed + place * lanes).read(halves), wide)
        )
        even, odd = (Value(codes.code, products).lanes(range(i, 2 * lanes, 2)).value for i in (0, 1))
        total = builder.add(total, builder.add(even, odd))
    return Value(codes.code, builder.sitofp(total, ir.VectorType(FLOAT, lanes)))


def _int4(codes: Pointer, lanes: int, place: int) -> Value:
    builder, words = codes.code.builder, ir.VectorType(WORD, lanes)
    kept = builder.and_(builder.lshr(codes.read(words), words(place // 4 * 16)), words(15 << place % 4 * 4))
    return Value(codes.code, builder.sitofp(kept, ir.VectorType(FLOAT, lanes)))


def _fp4(codes: Pointer, lanes: int, place: int) -> Value:
    """Puts the sign, exponent and fraction in a float16's places, which is right for subnormals too."""
    builder, halves = codes.code.builder, ir.VectorType(HALF_WORD, lanes)
    bits = builder.ashr(builder.shl(codes.read(halves), halves(12 - 4 * place)), halves(3))
    return _float16(codes.code, builder.and_(bits, halves(0x8E00)))


def _fp8(codes: Pointer, lanes: int, _place: int) -> Value:
    builder, halves = codes.code.builder, ir.VectorType(HALF_WORD, lanes)
    bits = builder.shl(builder.sext(codes.read(ir.VectorType(BYTE, lanes)), halves), halves(7))
    return _float16(codes.code, builder.and_(bits, halves(0xBF80)))


def _fp8_in_place(codes: Pointer, lanes: int, place: int) -> Value:
    """Puts the fields in a bfloat16's places, two to a lane, which saves the conversion."""
    builder, words, halves = (
        codes.code.builder,
        ir.VectorType(WORD, lanes),
        ir.VectorType(HALF_WORD, 2 * lanes),
    )
    if place % 2:
        high = codes.read(halves)
    else:
        swapped = Value(codes.code, codes.read(ir.VectorType(BYTE, 4 * lanes))).lanes(
            [i ^ 1 for i in range(4 * lanes)]
        )
        high = builder.bitcast(swapped.value, halves)
    pairs = builder.ashr(high, halves(4))
    if place < 2:
        pairs = Value(codes.code, pairs).lanes([i ^ 1 for i in range(2 * lanes)]).value
    return _float32(codes.code, builder.and_(builder.bitcast(pairs, words), words(0x87F00000)))


def _float16(code: Code, bits: Any) -> Value:
    halves = code.builder.bitcast(bits, ir.VectorType(ir.HalfType(), bits.type.count))
    return Value(code, code.builder.fpext(halves, ir.VectorType(FLOAT, bits.type.count)))


def _float32(code: Code, bits: Any) -> Value:
    return Value(code, code.builder.bitcast(bits, ir.VectorType(FLOAT, bits.type.count)))
