"""Where LoRA adapters apply in a rank's model, and how one lies in a slot of the arena. It needs no torch.

A linear layer may fuse several of a checkpoint's modules. Its outputs are then several *segments*, and an
adapter has a pair of matrices for each segment whose module it targets.

A slot begins with a table that has an entry for each of the model's segments, and the matrices follow. So an
adapter takes only the room of its own targets and ranks, and its bytes are the same for slots of any size.
`AdapterBatch`, in the kernels' interface, has the table's fields.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.tensors import ITEM_SIZE, Matrix, MatrixSlice

EMBEDDING, HEAD = "embedding", "head"
TABLE_FIELDS = 5
_ALIGNMENT = 256


class Slots(msgspec.Struct, frozen=True):
    """A rank's slots, which lie between its weights and its blocks. A model without adapters has none."""

    count: int = 0
    # The bytes of each, and the highest rank of an adapter in one.
    size: int = 0
    rank: int = 0

    @property
    def total(self) -> int:
        return self.count * self.size


NO_SLOTS = Slots()


@dataclass(frozen=True)
class Segment:
    """Consecutive outputs of one linear layer that all come from one of the checkpoint's modules."""

    # The linear layer's name in the image, its outputs, and the first of those that this segment has.
    layer: str
    layer_outputs: int
    first: int
    slices: tuple[MatrixSlice, ...]

    @cached_property
    def module(self) -> str:
        return self.slices[0].source.removesuffix(".weight")

    @property
    def whole(self) -> tuple[int, int]:
        """The module's outputs and inputs."""
        return math.prod(self.slices[0].outputs), self.slices[0].inputs

    @cached_property
    def outputs(self) -> int:
        return sum(taken.row_count for taken in self.slices)

    @cached_property
    def inputs(self) -> int:
        return len(range(self.slices[0].inputs)[self.slices[0].columns])


@dataclass(frozen=True)
class SlotLayout:
    """The segments of one rank's model, in the order of a slot's table."""

    spec: ModelSpec
    segments: list[Segment]

    @classmethod
    def of(cls, spec: ModelSpec) -> "SlotLayout":
        return cls(spec, [segment for matrix in _matrices(spec) for segment in _segments(matrix)])

    def place(self, rank_of: Callable[[Segment], int]) -> tuple[list[tuple[int, ...]], int]:
        """The table of an adapter with these ranks, and the bytes that the adapter takes in a slot."""
        item, table = ITEM_SIZE[self.spec.dtype], list[tuple[int, ...]]()
        size = _aligned(len(self.segments) * TABLE_FIELDS * 8)
        for segment in self.segments:
            rank = rank_of(segment)
            b = size + _aligned(rank * segment.inputs * item)
            table.append((segment.first, segment.outputs, rank, size // item, b // item))
            size = b + _aligned(rank * segment.outputs * item)
        return table, size

    def size_at(self, rank: int) -> int:
        """The bytes of an adapter of this rank on every linear layer but the head."""
        return self.place(lambda segment: 0 if segment.layer in (EMBEDDING, HEAD) else rank)[1]


def _matrices(spec: ModelSpec) -> Iterator[Matrix]:
    """The linear layers that are not experts. The head counts even if it is tied to the embedding."""
    tokens, hidden = spec.vocab_size, spec.hidden_size
    # A checkpoint may store a tied table under the head's name alone, but an adapter tells the two apart.
    naming = spec.naming
    table = "embed_tokens.weight" if naming.embedding == naming.head else naming.embedding
    # An embedding is a product by one-hot inputs. Every rank adds its whole update, after the ranks' sum.
    yield Matrix(EMBEDDING, (hidden, tokens), [MatrixSlice(table, (hidden,), tokens)])
    # In the dense format, each matrix is one weight.
    for weight in msgspec.structs.replace(spec, format=Dense(), tied_embeddings=False).weights():
        if weight.matrix and len(weight.matrix.shape) == 2:
            yield weight.matrix


def _segments(matrix: Matrix) -> Iterator[Segment]:
    first = 0
    for _, slices in itertools.groupby(matrix.slices, lambda taken: taken.source):
        segment = Segment(matrix.name, matrix.shape[0], first, tuple(slices))
        first += segment.outputs
        yield segment


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
