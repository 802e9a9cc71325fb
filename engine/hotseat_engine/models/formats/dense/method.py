"""Products by unquantized matrices."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.interface import FusedExperts, Linear, Tensors
from hotseat_engine.models.tensors import Weight
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface import Activation, Kernels


@dataclass(frozen=True)
class DenseMethod:
    format: Dense

    def repack(self, weight: Weight, rows: Tensor) -> Tensor:
        """The kernels read the rows as the checkpoint stores them."""
        return rows

    def linear(self, tensors: Tensors, name: str, bias: Tensor | None) -> Linear:
        return DenseLinear(tensors[name], bias)

    def experts(
        self, tensors: Tensors, gate_up: str, down: str, top_k: int, activation: Activation
    ) -> FusedExperts:
        return DenseExperts(tensors[gate_up], tensors[down], top_k, activation)


@dataclass(frozen=True, eq=False)
class DenseLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)

    def checks(self, trials: Trials) -> Iterable[Check]:
        """A GPU runs torch's own product, which needs no check."""
        return ()


@dataclass(frozen=True, eq=False)
class DenseExperts:
    # [experts, 2 * inner, hidden] and [experts, hidden, inner]
    gate_up: Tensor
    down: Tensor
    top_k: int
    activation: Activation

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, kernels: Kernels) -> Tensor:
        return kernels.experts(x, self.gate_up, self.down, chosen, shares, self.activation)

    def checks(self, trials: Trials) -> Iterable[Check]:
        yield "experts", partial(trials.experts, self.gate_up, self.down, self.top_k, self.activation)
