"""What a weight format provides: a `LinearFormat`, which needs no torch, and its `LinearMethod`.

Every matrix product of a model goes through its format: mixers, MLPs, routers, experts and the head. A format
that leaves some modules unquantized tells them by `MatrixSlice.source`, and hands those to the dense format.
"""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Protocol

from torch import Tensor

from hotseat_engine.models.tensors import DType, Matrix, Weight
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface import Activation, Kernels

# A model's tensors in the arena, by the names of their `Weight`s.
Tensors = Mapping[str, Tensor]


class LinearFormat(Protocol):
    """A format's spec: a frozen, tagged msgspec struct that holds its settings."""

    # Its `LinearMethod`, as "module:class". The class is called with the spec.
    implementation: ClassVar[str]
    # The safetensors dtypes that a checkpoint in this format may hold.
    stored_dtypes: ClassVar[frozenset[str]]

    def weights(self, matrix: Matrix, dtype: DType) -> Iterator[Weight]:
        """The image's tensors for `matrix`, each with this rank's cut of the checkpoint's tensors.

        Their names begin with the matrix's. `dtype` is that of the model's activations.
        """


class Product(Protocol):
    def checks(self, trials: Trials) -> Iterable[Check]:
        """A check for each way in which this product launches a kernel."""


class Linear(Product, Protocol):
    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Maps [tokens, inputs] to [tokens, outputs]."""


class FusedExperts(Product, Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, kernels: Kernels) -> Tensor:
        """Sums the gated MLPs of each token's `chosen` experts, weighted by `shares`.

        Both are [tokens, top_k]. A choice outside this rank's experts adds nothing.
        """


class LinearMethod(Protocol):
    """A format's torch half: it repacks weights when the image is made, and multiplies by them."""

    def repack(self, weight: Weight, rows: Tensor) -> Tensor:
        """Turns consecutive rows of one of the weight's parts into as many numbers of the image.

        The loader converts the result to the weight's dtype. This runs once, so a wake stays a plain copy.
        """

    def linear(self, tensors: Tensors, name: str, bias: Tensor | None) -> Linear:
        """The product by the matrix with this name."""

    def experts(
        self, tensors: Tensors, gate_up: str, down: str, top_k: int, activation: Activation
    ) -> FusedExperts:
        """The experts whose stacked matrices have the names `gate_up` and `down`."""


def method_of(format: LinearFormat) -> LinearMethod:
    method: LinearMethod = pkgutil.resolve_name(format.implementation)(format)
    return method
