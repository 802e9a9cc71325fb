"""Fills the image's quantized matrices from a checkpoint, and multiplies by them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.models.formats.dense.method import DenseLinear, StackedExperts, expert_biases
from hotseat_engine.models.formats.interface import FusedExperts, Linear, Tensors
from hotseat_engine.models.formats.quantized.reader import MatrixReader
from hotseat_engine.models.formats.quantized.spec import Packing, Piece, Quantization, packing_of
from hotseat_engine.models.formats.quantized.storage import stem_of
from hotseat_engine.models.tensors import Matrix, MatrixSlice
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.feed_forward import Activation
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Quantized
from hotseat_kernels.reference.quantized import unpack

# The most weights that are repacked at once.
_RUN_ELEMENTS = 2**20
_Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class QuantizedMethod:
    format: Quantization

    def load(self, matrix: Matrix, read: _Read) -> Iterator[tuple[str, Tensor]]:
        for piece in self.format.pieces(matrix):
            if piece.packing:
                yield from self._repacked(piece.matrix, piece.packing, read)
            elif not self.format.is_plain(piece):
                for taken, expert in _single_matrices(piece.matrix):
                    yield from ((piece.matrix.name, run) for run in self._unpacked(taken, expert, read))

    def linear(self, tensors: Tensors, name: str, bias: Tensor | None) -> Linear:
        weights = [_weight(piece, tensors) for piece in self.format.pieces(tensors.matrices[name])]
        sizes = [each.shape[0] for each in weights]
        biases = [None] * len(weights) if bias is None else torch.split(bias, sizes)
        products: list[Linear] = [
            DenseLinear(weight, own) if isinstance(weight, Tensor) else QuantizedLinear(weight, own)
            for weight, own in zip(weights, biases, strict=True)
        ]
        return products[0] if len(products) == 1 else JoinedLinear(products)

    def experts(
        self, tensors: Tensors, gate_up: str, down: str, top_k: int, activation: Activation
    ) -> FusedExperts:
        (first,), (second,) = (self.format.pieces(tensors.matrices[name]) for name in (gate_up, down))
        biases = expert_biases(tensors, gate_up, down)
        return StackedExperts(_weight(first, tensors), _weight(second, tensors), top_k, activation, biases)

    def _repacked(self, matrix: Matrix, packing: Packing, read: _Read) -> Iterator[tuple[str, Tensor]]:
        rows_done, shuffle = 0, torch.empty(0)
        for taken, expert in _single_matrices(matrix):
            storage, columns = self.format.storage_of(taken), range(taken.inputs)[taken.columns]
            assert storage
            reader = MatrixReader(storage, packing, columns, stem_of(taken), expert, read)
            for rows in _runs(taken):
                for role, tensor in reader.rows(rows).tensors().items():
                    # All rows of one matrix, such as an expert's gate and up, share this tensor.
                    if role == packing.shuffle and rows_done % matrix.shape[-2]:
                        _require_equal(shuffle, tensor, taken)
                        continue
                    shuffle = tensor if role == packing.shuffle else shuffle
                    yield f"{matrix.name}.{role}", tensor
                rows_done += len(rows)

    def _unpacked(self, taken: MatrixSlice, expert: int | None, read: _Read) -> Iterator[Tensor]:
        """The slice as floats, for a piece that no packing holds."""
        if not (storage := self.format.storage_of(taken)):
            plain = read(taken.source) if expert is None else read(taken.source)[expert]
            yield from (
                (plain.T if taken.transposed else plain)[rows, taken.columns] for rows in _runs(taken)
            )
            return
        whole = range(taken.inputs)
        packing = packing_of(storage, whole)
        assert packing
        packing = replace(packing, shuffle=packing.shuffle and "column_groups")
        reader = MatrixReader(storage, packing, whole, stem_of(taken), expert, read)
        yield from (unpack(reader.rows(rows))[:, taken.columns] for rows in _runs(taken))


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    weight: Quantized
    bias: Tensor | None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.quantized_linear(x, self.weight, self.bias)

    def checks(self, trials: Trials) -> Iterable[Check]:
        yield f"{self.weight.encoding} product", partial(trials.quantized_linear, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class JoinedLinear:
    """A fused layer whose modules are stored in different ways. Each has a product of its own."""

    products: list[Linear]

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return torch.cat([product(x, kernels) for product in self.products], dim=1)

    def checks(self, trials: Trials) -> Iterable[Check]:
        return (check for product in self.products for check in product.checks(trials))


def _weight(piece: Piece, tensors: Tensors) -> Tensor | Quantized:
    name, packing = piece.matrix.name, piece.packing
    if not packing:
        return tensors[name]
    own = {role: tensors[f"{name}.{role}"] for role, _, _ in packing.tensors(piece.matrix.shape[:-1])}
    return Quantized(packing.encoding, group=packing.group, **own)


def _single_matrices(matrix: Matrix) -> Iterator[tuple[MatrixSlice, int | None]]:
    """Each slice, once for each expert that it takes from a stack."""
    for taken in matrix.slices:
        experts = range(taken.stack[0])[taken.stack[1]] if taken.stack else [None]
        yield from ((taken, expert) for expert in experts)


def _runs(taken: MatrixSlice) -> Iterable[Tensor]:
    """The indices of the slice's rows, a bounded number at a time."""
    rows = torch.arange(math.prod(taken.outputs)).view(taken.outputs)[taken.rows].flatten()
    return torch.split(rows, max(_RUN_ELEMENTS // taken.inputs, 1)) if len(rows) else ()


def _require_equal(first: Tensor, other: Tensor, taken: MatrixSlice) -> None:
    if not torch.equal(first, other):
        raise Unservable(
            "UnsupportedQuantization",
            f"{stem_of(taken)} orders its inputs (g_idx) otherwise than the same expert's gate, and one "
            "kernel computes both. Use a release of the model without desc_act or actorder.",
        )
