"""Which of a model's matrices are quantized, and the tensors that a rank's part of each has in the image."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar, Literal

import msgspec

from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.quantized.storage import Encoding, Storage, stem_of
from hotseat_engine.models.tensors import (
    FLOATS,
    DType,
    Element,
    Matrix,
    MatrixSlice,
    Shape,
    Wanted,
    Weight,
)

# The image's type for each type of stored scales. A uint8 is a power of two.
SCALE_TYPES: dict[str, Element] = {**FLOATS, "F8_E4M3": "float8_e4m3fn", "U8": "uint8", "F8_E8M0": "uint8"}


@dataclass(frozen=True)
class Packing:
    """How some rows lie in the image. The names are those of the kernels' `Quantized`.

    Every row has scales of its own, so a rank may take any rows, and fused matrices keep their own scales.
    """

    encoding: Encoding
    columns: int
    group: int
    groups: int
    scale_type: Element
    zeros: bool
    row_scales: bool
    # The tensor that tells the columns' groups, if they are shuffled.
    shuffle: Literal["order", "column_groups"] | None

    def tensors(self, rows: Shape) -> Iterator[tuple[str, Shape, Element]]:
        yield "codes", (*rows, self.columns // (2 if self.encoding in ("int4", "fp4") else 1)), "uint8"
        yield "scales", (*rows, self.groups), self.scale_type
        if self.zeros:
            yield "zeros", (*rows, self.groups), "int8" if self.encoding == "int8" else "uint8"
        if self.row_scales:
            yield "row_scales", rows, "float32"
        if self.shuffle:
            yield self.shuffle, (*rows[:-1], self.columns), "int32"


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a matrix that one kernel multiplies by. Without a packing they are plain floats."""

    matrix: Matrix
    packing: Packing | None


class Quantization(msgspec.Struct, frozen=True, tag=True, dict=True):
    """Knows each matrix's `Storage`. None stands for plain floats.

    A model may have tens of thousands of matrices, so only those that differ from most of their shape are
    listed by name.
    """

    implementation: ClassVar[str] = "hotseat_engine.models.formats.quantized.method:QuantizedMethod"

    usual: tuple[Storage, ...]
    unusual: tuple[tuple[Storage | None, tuple[str, ...]], ...]

    @classmethod
    def of(cls, storages: Mapping[tuple[str, Shape], Storage | None]) -> "Quantization":
        """Takes the storage of every matrix, by its source and its whole shape."""
        sources: dict[Shape, dict[Storage | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        for (source, shape), storage in storages.items():
            sources[shape][storage].append(source)
        usual, unusual = [], []
        for alike in sources.values():
            (most, _), *others = sorted(alike.items(), key=lambda item: -len(item[1]))
            usual += [most] if most else []
            unusual += [(storage, tuple(names)) for storage, names in others]
        return cls(tuple(usual), tuple(unusual))

    @property
    def storages(self) -> list[Storage]:
        return [*self.usual, *(storage for storage, _ in self.unusual if storage)]

    @cached_property
    def _index(self) -> dict[str | Shape, Storage | None]:
        by_name = {source: storage for storage, sources in self.unusual for source in sources}
        return {storage.shape: storage for storage in self.usual} | by_name

    def storage_of(self, taken: MatrixSlice) -> Storage | None:
        return self._index.get(taken.source if taken.source in self._index else taken.whole_shape)

    def stored(self, taken: MatrixSlice) -> Iterator[tuple[str, Wanted]]:
        if not (storage := self.storage_of(taken)):
            yield from Dense().stored(taken)
            return
        stem = stem_of(taken)
        yield from ((stem + each.suffix, Wanted(each.shape, each.dtype)) for each in storage.tensors)

    def weights(self, matrix: Matrix, dtype: DType) -> Iterator[Weight]:
        for piece in self.pieces(matrix):
            name, shape = piece.matrix.name, piece.matrix.shape
            if piece.packing:
                tensors = piece.packing.tensors(shape[:-1])
                yield from (Weight(f"{name}.{role}", size, element, []) for role, size, element in tensors)
            elif self.is_plain(piece):
                yield from Dense().weights(piece.matrix, dtype)
            else:
                yield Weight(name, shape, dtype, [])

    def is_plain(self, piece: Piece) -> bool:
        """False for a piece without a packing if quantized rows have to be unpacked for it."""
        return not any(map(self.storage_of, piece.matrix.slices))

    def pieces(self, matrix: Matrix) -> list[Piece]:
        """Splits a fused matrix where its packing changes. A stack of experts is always one piece."""
        if len(matrix.shape) == 3:
            return [Piece(matrix, _common(set(map(self._packing, matrix.slices))))]

        def kind(taken: MatrixSlice) -> tuple[Packing | None, str | None]:
            # Only a module's own rows are sure to be shuffled alike.
            packing = self._packing(taken)
            return packing, taken.source if packing and packing.shuffle else None

        runs = [(packing, list(slices)) for (packing, _), slices in itertools.groupby(matrix.slices, kind)]
        if len(runs) == 1:
            return [Piece(matrix, runs[0][0])]
        rows = [sum(taken.row_count for taken in slices) for _, slices in runs[:-1]]
        rows.append(matrix.shape[0] - sum(rows))
        return [
            Piece(Matrix(f"{matrix.name}.{index}", (rows[index], matrix.shape[1]), slices), packing)
            for index, (packing, slices) in enumerate(runs)
        ]

    def _packing(self, taken: MatrixSlice) -> Packing | None:
        storage = self.storage_of(taken)
        return packing_of(storage, range(taken.inputs)[taken.columns]) if storage else None


@lru_cache(256)
def packing_of(storage: Storage, columns: range) -> Packing | None:
    """The packing that keeps these columns exactly, which is the same for each rank's. None if none does."""
    inputs, group, width = storage.shape[-1], storage.block[1], len(columns)
    if storage.bits == 4 and width % 2:
        return None
    shuffle: Literal["order", "column_groups"] | None = None
    if group >= inputs:
        group = width
    elif storage.shuffled:
        # A part of the columns has uneven parts of all the groups, so sorting would not even them out.
        shuffle = "order" if width == inputs else "column_groups"
    elif width < inputs:
        # Where a cut falls inside a group, smaller groups repeat its scale.
        group = math.gcd(group, width, columns.start)
    if storage.scales:
        scale_type = SCALE_TYPES[storage.scales.dtype]
    else:
        scale_type = "float32" if storage.codes.dtype == "F32" else "bfloat16"
    groups = -(-(inputs if shuffle else width) // group)
    zeros, row_scales = bool(storage.zeros), bool(storage.global_scale)
    return Packing(storage.encoding, width, group, groups, scale_type, zeros, row_scales, shuffle)


def _common(packings: set[Packing | None]) -> Packing | None:
    """A packing that can hold each of these exactly, if there is one."""
    if len(packings) == 1:
        return packings.pop()
    packed = [each for each in packings if each and not each.shuffle]
    if len(packed) < len(packings) or len({each.encoding for each in packed}) > 1:
        return None
    first, group = packed[0], math.gcd(*(each.group for each in packed))
    return replace(
        first,
        group=group,
        groups=-(-first.columns // group),
        scale_type=first.scale_type if len({each.scale_type for each in packed}) == 1 else "float32",
        zeros=any(each.zeros for each in packed),
        row_scales=any(each.row_scales for each in packed),
    )
