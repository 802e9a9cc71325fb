"""Describes a rank's tensors, and the parts of the checkpoint that they are made of, without torch."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

DType = Literal["bfloat16", "float16", "float32"]
# Safetensors' names for those types.
FLOATS: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# The types of all that lies in the arena, which includes quantized numbers.
Element = DType | Literal["float8_e4m3fn", "int8", "uint8", "int32"]
ITEM_SIZE: dict[Element, int] = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
}

Shape = tuple[int, ...]
ALL = slice(None)


class Shard(msgspec.Struct, frozen=True):
    """Which part of a model one rank holds. All ranks' parts have the same shapes."""

    rank: int = 0
    ranks: int = 1
    # Expert parallelism: each rank holds whole experts, instead of a slice of every expert.
    experts: bool = False

    def count(self, total: int) -> int:
        """How many of `total` things each rank holds."""
        return -(-total // self.ranks)

    def span(self, total: int) -> slice:
        """The things that this rank holds. If there are fewer things than ranks, several ranks hold each."""
        first = self.rank * total // self.ranks
        return slice(first, first + self.count(total))

    def vocabulary(self, total: int) -> slice:
        """The tokens that this rank holds. The ranks need not divide them: the last ranks pad their rows."""
        count = self.count(total)
        return slice(min(self.rank * count, total), min((self.rank + 1) * count, total))


class Wanted(NamedTuple):
    """What a tensor of the checkpoint must be."""

    shape: Shape
    # Safetensors' name for its type. None allows any of `FLOATS`.
    dtype: str | None = None


@dataclass(frozen=True, slots=True)
class Part:
    """A part of one checkpoint tensor: `source.view(view)[cut].permute(order)`.

    An empty `view` or `order` changes nothing.
    """

    source: str
    # The shape that the checkpoint's tensor must have.
    stored: Shape
    cut: tuple[slice, ...] = ()
    view: Shape = ()
    order: tuple[int, ...] = ()

    @property
    def elements(self) -> int:
        return _elements(self.view or self.stored, self.cut)


@dataclass(frozen=True)
class Weight:
    """One tensor of the weight image.

    It holds its `parts` one after another, followed by zeros if they end early. Or it holds `constants`.
    """

    name: str
    shape: Shape
    dtype: Element
    parts: list[Part]
    # This is added to each number as it is loaded.
    plus: float = 0.0
    # If set, a number that is not finite and above 0 is loaded as 1.
    positive: bool = False
    constants: tuple[float, ...] = ()
    # Set for the tensors of a linear layer. The model's format fills those that have no parts.
    matrix: "Matrix | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype]


@dataclass(frozen=True, slots=True)
class MatrixSlice:
    """Some rows and columns of a checkpoint's [outputs, inputs] matrix, whatever format it is stored in."""

    # The name that the matrix has in an unquantized checkpoint.
    source: str
    # The outputs are seen in this shape, such as (heads, head_dim), and `rows` cuts its leading axes.
    outputs: Shape
    inputs: int
    rows: tuple[slice, ...] = ()
    columns: slice = field(default_factory=lambda: ALL)
    # If the tensor stacks the matrices of several experts: how many it holds, and which of them are taken.
    stack: tuple[int, slice] | None = None
    # True if each matrix is stored as [inputs, outputs].
    transposed: bool = False

    @property
    def row_count(self) -> int:
        return _elements(self.outputs, self.rows)

    @property
    def whole_shape(self) -> Shape:
        """The shape of what it is a slice of: [outputs, inputs], or [experts, outputs, inputs]."""
        shape = (math.prod(self.outputs), self.inputs)
        return (self.stack[0], *shape) if self.stack else shape


@dataclass(frozen=True)
class Matrix:
    """A rank's matrix for one linear layer: the rows of its `slices` in order, then rows of zeros."""

    name: str
    # [outputs, inputs], or [experts, outputs, inputs].
    shape: Shape
    slices: list[MatrixSlice]


def _elements(shape: Shape, cut: tuple[slice, ...]) -> int:
    taken = (len(range(size)[span]) for size, span in zip(shape, cut, strict=False))
    return math.prod(taken) * math.prod(shape[len(cut) :])
