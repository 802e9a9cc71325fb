"""Products by unquantized matrices."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from hotseat_engine.models.formats.dense.spec import Dense
from hotseat_engine.models.formats.interface import FusedExperts, Linear, Tensors
from hotseat_engine.models.tensors import Matrix
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.feed_forward import Activation, Choices, ExpertBiases, SharedExpert
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.linear import Quantized


@dataclass(frozen=True)
class DenseMethod:
    format: Dense

    def load(self, matrix: Matrix, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The kernels read the rows as the checkpoint stores them, so each weight has parts."""
        return iter(())

    def linear(self, tensors: Tensors, name: str, bias: Tensor | None) -> Linear:
        return DenseLinear(tensors[name], bias)

    def experts(
        self, tensors: Tensors, gate_up: str, down: str, top_k: int, activation: Activation
    ) -> FusedExperts:
        biases = expert_biases(tensors, gate_up, down)
        return StackedExperts(tensors[gate_up], tensors[down], top_k, activation, biases)


def expert_biases(tensors: Tensors, gate_up: str, down: str) -> ExpertBiases | None:
    return (tensors[f"{gate_up}.bias"], tensors[f"{down}.bias"]) if f"{down}.bias" in tensors else None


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
class StackedExperts:
    """One kernel takes plain and quantized stacks, so every format's experts are these."""

    # [experts, 2 * inner, hidden] and [experts, hidden, inner]
    gate_up: Tensor | Quantized
    down: Tensor | Quantized
    top_k: int
    activation: Activation
    biases: ExpertBiases | None

    def __call__(self, x: Tensor, choices: Choices, shared: SharedExpert | None, kernels: Kernels) -> Tensor:
        return kernels.experts(x, self.gate_up, self.down, choices, self.activation, self.biases, shared)

    def checks(self, trials: Trials) -> Iterable[Check]:
        settings = (self.top_k, self.activation, self.biases)
        yield "experts", partial(trials.experts, self.gate_up, self.down, *settings)
