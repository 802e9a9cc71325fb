"""The RMS norm."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface import Kernels


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.norm(x, self.weight, self.eps)

    def check(self, trials: Trials) -> Check:
        return "norm", partial(trials.norm, len(self.weight), self.weight.dtype)
