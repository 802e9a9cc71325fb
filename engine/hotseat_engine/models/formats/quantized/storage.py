"""How a checkpoint stores one quantized matrix, or one stack of them."""

from typing import Literal

import msgspec

from hotseat_engine.models.tensors import MatrixSlice, Shape

# fp8 is e4m3, and fp4 is e2m1.
Encoding = Literal["fp8", "int8", "int4", "fp4"]


class StoredTensor(msgspec.Struct, frozen=True):
    # What follows `stem_of` the matrix in the tensor's name.
    suffix: str
    shape: Shape
    # Safetensors' name for its type.
    dtype: str


class Storage(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """A weight is `(code - zero) * scale`, where a block of rows and columns shares the zero and the scale.

    Codes that share a byte or an int32 are neighbours in a row, the first in the lowest bits. Zeros that do
    are neighbours in a column. Integers in an int32 are unsigned.
    """

    # [outputs, inputs], or [experts, outputs, inputs].
    shape: Shape
    encoding: Encoding
    codes: StoredTensor
    # Without scales, `codes` holds plain floats, and each row is quantized as it is loaded.
    scales: StoredTensor | None
    block: tuple[int, int]
    # True if the tensors have the inputs first and the outputs last.
    transposed: bool = False
    # AWQ packs its codes as it does its zeros, and both with the even rows before the odd ones.
    awq: bool = False
    zeros: StoredTensor | None = None
    # The first version of GPTQ's format stores each zero one too low.
    zeros_too_low: bool = False
    # Each input's group. Unless it is `shuffled`, it holds what `block` says anyway.
    g_idx: StoredTensor | None = None
    shuffled: bool = False
    # NVFP4's second scale. compressed-tensors divides by it, and ModelOpt multiplies.
    global_scale: StoredTensor | None = None
    global_scale_divides: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.encoding in ("int4", "fp4") else 8

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of blocks down and across. The last ones may be short."""
        return -(-self.shape[-2] // self.block[0]), -(-self.shape[-1] // self.block[1])

    @property
    def tensors(self) -> list[StoredTensor]:
        return [each for each in (self.codes, self.scales, self.zeros, self.g_idx, self.global_scale) if each]


def stem_of(taken: MatrixSlice) -> str:
    """The start of the names of the matrix's tensors: a module, or the tensor that stacks plain experts."""
    return taken.source.removesuffix(".weight")
