"""A linear layer's product, its quantized matrix, and what LoRA adapters add to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from torch import Tensor

# fp8 is e4m3, and fp4 is e2m1. An int8 is signed, and an int4 is not.
Encoding = Literal["fp8", "int8", "int4", "fp4"]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantized [outputs, inputs] matrix. In a stack of experts, each tensor has one more axis in front.

    A weight is `(code - zero) * scale * row_scale`, with the zero and scale of its row and group of columns.
    All tensors are contiguous, and all codes and scales are finite.
    """

    encoding: Encoding
    # [outputs, inputs] in any type of one byte. With 4 bits it is uint8 [outputs, inputs / 2], and an even
    # column is the low half of its byte.
    codes: Tensor
    # [outputs, groups] in float32, float16, bfloat16 or float8_e4m3fn. A uint8 stands for 2 ** (it - 127).
    scales: Tensor
    # How many columns share a scale. The last group may be short. Multiples of 16, and whole rows, are fast.
    group: int
    # [outputs, groups], uint8 for int4 and int8 for int8. Without them int4's zero is 8, and int8's is 0.
    zeros: Tensor | None = None
    # float32 [outputs]: NVFP4's global scale. Each part of a fused matrix has its own.
    row_scales: Tensor | None = None
    # int32 [inputs]: the input that each column multiplies. GPTQ's `desc_act` scatters a group's inputs, and
    # this lets the columns be stored sorted by group.
    order: Tensor | None = None
    # int32 [inputs]: each column's group, in place of `column // group`. It is slower than `order`, and is
    # for a rank that holds uneven parts of all the groups.
    column_groups: Tensor | None = None

    @property
    def per_byte(self) -> int:
        return 2 if self.encoding in ("int4", "fp4") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.per_byte)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)

    def __getitem__(self, expert: int) -> "Quantized":
        return self.map(lambda tensor: tensor[expert])


Matrix = Tensor | Quantized
_Weight = TypeVar("_Weight", Tensor, Quantized, contravariant=True)


class Product(Protocol[_Weight]):
    def __call__(self, x: Tensor, weight: _Weight, bias: Tensor | None = None) -> Tensor:
        """Multiplies [tokens, inputs] by the transpose of [outputs, inputs], giving [tokens, outputs]."""


# The numbers in one entry of an adapter's table.
LORA_FIELDS = 5


@dataclass(frozen=True)
class AdapterBatch:
    """The LoRA adapters that a step's tokens use. A slot that no token uses may hold anything.

    A slot begins with a table of `entries`, one for each segment of a linear layer's outputs. An entry has
    the segment's first output, its width, the adapter's rank there (0 for none), and where A and B begin in
    the slot's `weights`, at multiples of 16. A is [rank, inputs], and B is [rank, width] and already scaled.
    """

    # int64 [tokens]: each token's slot, counted from 1, or 0 for none.
    slots: Tensor
    # The same memory, with a row for each slot: in the model's dtype, and as int64.
    weights: Tensor
    tables: Tensor
    entries: int
    # No entry's rank is higher.
    rank: int


@dataclass(frozen=True)
class Site:
    """A linear layer as adapters see it. Its segments have these `widths`, and entries from `entry` on."""

    entry: int
    inputs: int
    outputs: int
    widths: tuple[int, ...]


class AddLora(Protocol):
    def __call__(self, out: Tensor, x: Tensor, site: Site) -> None:
        """Adds each token's `x @ A.T @ B` to `out`. An int64 `x` of token ids stands for one-hot rows."""
