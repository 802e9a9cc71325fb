"""Gated DeltaNet, for this rank's heads."""

from collections.abc import Iterator

from torch import Tensor

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.delta_net.spec import DeltaNet
from hotseat_engine.models.mixers.recurrent import RecurrentCore
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.recurrence import Convolution, GatedNorm


class DeltaNetLayer:
    """Gated DeltaNet over this rank's heads. Its weights and its states are views of the arena."""

    def __init__(self, spec: DeltaNet, builder: Builder, cache: LayerCache) -> None:
        key_heads = builder.model.shard.count(spec.key_heads)
        self._entry, self._gates, self._out = map(builder.linear, ("entry", "gates", "out"))
        convolution = Convolution(
            taps=builder.tensor("taps"),
            log_decay=builder.tensor("log_decay"),
            step_bias=builder.tensor("decay_bias"),
            unit_heads=2 * key_heads,
        )
        norm = GatedNorm(
            builder.tensor("head_norm"), builder.model.norm_eps, spec.value_dim, gate_first=False
        )
        self._core = RecurrentCore(cache, convolution, norm, key_heads)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        kernels = step.kernels
        return self._out(self._core(self._entry(x, kernels), self._gates(x, kernels), step), kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        return self._core.checks(trials)
