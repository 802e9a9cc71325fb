"""The RMS norm and LayerNorm."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.norm(x, self.weight, self.eps)

    def of_sum(self, x: Tensor, update: Tensor, scale: float, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns `x + scale * update` and its norm."""
        return kernels.add_norm(x, update, scale, self.weight, self.eps)

    def check(self, trials: Trials) -> Check:
        return "norm", partial(trials.norm, len(self.weight), self.weight.dtype)

    def check_of_sum(self, trials: Trials) -> Check:
        return "add_norm", partial(trials.add_norm, len(self.weight), self.weight.dtype)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.layer_norm(x, self.weight, self.bias, self.eps)

    def of_sum(self, x: Tensor, update: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns `x + update` and its norm."""
        return kernels.add_layer_norm(x, update, self.weight, self.bias, self.eps)

    def checks(self, trials: Trials) -> Iterator[Check]:
        settings = len(self.weight), self.weight.dtype, self.bias is not None
        yield "layer_norm", partial(trials.layer_norm, *settings)
        yield "add_layer_norm", partial(trials.add_layer_norm, *settings)
