"""Mamba-2, for this rank's heads."""

import math
from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import pad

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.mamba.spec import Mamba
from hotseat_engine.models.mixers.recurrent import RecurrentCore
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.recurrence import Convolution, GatedNorm


class MambaLayer:
    """Mamba-2 over this rank's heads. Its weights and its states are views of the arena."""

    def __init__(self, spec: Mamba, builder: Builder, cache: LayerCache) -> None:
        self._spec, self._shard = spec, builder.model.shard
        self._all_reduce = builder.collectives.all_reduce
        self._entry, self._out = builder.linear("entry"), builder.linear("out")
        convolution = Convolution(
            taps=builder.tensor("taps"),
            bias=builder.tensor("taps.bias") if spec.convolution_bias else None,
            log_decay=builder.tensor("log_decay"),
            step_bias=builder.tensor("step_bias"),
            least_step=float(spec.least_step),
            most_step=math.inf if spec.most_step is None else float(spec.most_step),
        )
        groups, weight = self._shard.count(spec.groups), builder.tensor("gated_norm")
        norm = GatedNorm(
            weight,
            builder.model.norm_eps,
            size=len(weight) // groups,
            gate_first=True,
            across_ranks=self._mean_of_group if self._shard.ranks > spec.groups else None,
        )
        self._core = RecurrentCore(cache, convolution, norm, groups, builder.tensor("skip"))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self._out(self._core(self._entry(x, step.kernels), None, step), step.kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        return self._core.checks(trials)

    def _mean_of_group(self, means: Tensor) -> Tensor:
        """Averages [tokens, 1] over the ranks that share this rank's group."""
        groups, own = self._spec.groups, self._shard.span(self._spec.groups)
        sums = self._all_reduce(pad(means, (own.start, groups - own.stop)))
        return sums[:, own] * (groups / self._shard.ranks)
