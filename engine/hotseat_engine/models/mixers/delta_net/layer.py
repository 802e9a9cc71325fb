"""Gated DeltaNet, for this rank's heads."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.delta_net.spec import DeltaNet
from hotseat_engine.models.mixers.recurrent import LayerState
from hotseat_kernels.checks.trials import Check, Trials


class DeltaNetLayer:
    """Gated DeltaNet over this rank's heads. Its weights and its states are views of the arena."""

    def __init__(self, spec: DeltaNet, builder: Builder, cache: LayerCache) -> None:
        shard, self._state = builder.model.shard, LayerState(cache)
        self._heads, self._key_heads = shard.count(spec.heads), shard.count(spec.key_heads)
        self._entry, self._gates, self._out = map(builder.linear, ("entry", "gates", "out"))
        self._taps, self._head_norm = builder.tensor("taps"), builder.norm("head_norm")
        self._log_decay, self._decay_bias = builder.tensor("log_decay"), builder.tensor("decay_bias")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        state, channels = self._state, len(self._taps)
        entered = self._entry(x, step.kernels)
        inputs = torch.cat((entered[:, :channels], self._gates(x, step.kernels)), dim=1)
        qkv, ba = state.convolve(inputs, step, self._taps)
        b, a = ba.chunk(2, dim=1)
        keep = softplus(a + self._decay_bias).mul_(self._log_decay.exp()).neg_().exp_()
        gates = torch.stack((keep, b.sigmoid()), dim=1)
        delta_rule = step.once("delta_rule", lambda step: step.kernels.delta_rule(state.recurrence(step)))
        read = delta_rule(qkv, gates, state.rows, state.first_row, self._key_heads)
        normed = self._head_norm(read, step.kernels).flatten(1)
        return self._out(normed.mul_(silu(entered[:, channels:])), step.kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield "delta_rule", partial(trials.delta_rule, self._state.shapes(self._key_heads, self._heads))
        yield self._head_norm.check(trials)
