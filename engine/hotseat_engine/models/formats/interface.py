"""What a weight format provides: a `LinearFormat`, which needs no torch, and its `LinearMethod`.

Every matrix product of a model goes through its format: mixers, MLPs, routers, experts and the head. A format
that leaves some modules unquantized tells them by `MatrixSlice.source`, and hands those to the dense format.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Protocol

from torch import Tensor

from hotseat_engine.models.tensors import DType, Matrix, MatrixSlice, Wanted, Weight
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.feed_forward import Activation, Choices, SharedExpert
from hotseat_kernels.interface.kernels import Kernels


class Tensors(dict[str, Tensor]):
    """A model's tensors in the arena, by the names of their `Weight`s, and the matrices that they form."""

    def __init__(self, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> None:
        super().__init__(tensors)
        self.matrices = matrices


class LinearFormat(Protocol):
    """A format's spec: a frozen, tagged msgspec struct that holds its settings."""

    # Its `LinearMethod`, as "module:class". The class is called with the spec.
    implementation: ClassVar[str]

    def stored(self, taken: MatrixSlice) -> Iterator[tuple[str, Wanted]]:
        """The checkpoint's tensors that hold the matrix which this is a slice of, by name."""

    def weights(self, matrix: Matrix, dtype: DType) -> Iterator[Weight]:
        """The image's tensors for `matrix`. Those that are plain cuts of the checkpoint's have parts.

        Their names begin with the matrix's. `dtype` is that of the model's activations.
        """


class Product(Protocol):
    def checks(self, trials: Trials) -> Iterable[Check]:
        """A check for each way in which this product launches a kernel."""


class Linear(Product, Protocol):
    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        """Maps [tokens, inputs] to [tokens, outputs]."""


class FusedExperts(Product, Protocol):
    def __call__(self, x: Tensor, choices: Choices, shared: SharedExpert | None, kernels: Kernels) -> Tensor:
        """Sums the gated MLPs of each token's `choices`, weighted by their shares, and the `shared` one."""


class LinearMethod(Protocol):
    """A format's torch half: it repacks weights when the image is made, and multiplies by them."""

    def load(self, matrix: Matrix, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the name of each weight that has no parts with its next numbers, a bounded run at a time.

        `read` gives a tensor of the checkpoint. The loader converts each run to its weight's dtype. This runs
        once, so a wake stays a plain copy.
        """

    def linear(self, tensors: Tensors, name: str, bias: Tensor | None) -> Linear:
        """The product by the matrix with this name."""

    def experts(
        self, tensors: Tensors, gate_up: str, down: str, top_k: int, activation: Activation
    ) -> FusedExperts:
        """The experts whose stacked matrices have the names `gate_up` and `down`.

        They have biases if there are tensors with those names and `.bias`.
        """


def method_of(format: LinearFormat) -> LinearMethod:
    method: LinearMethod = pkgutil.resolve_name(format.implementation)(format)
    return method
