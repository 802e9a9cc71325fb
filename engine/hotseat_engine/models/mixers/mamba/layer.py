"""Mamba-2, for this rank's heads."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.mamba.spec import Mamba
from hotseat_engine.models.mixers.recurrent import LayerState
from hotseat_kernels.checks.trials import Check, Trials


class MambaLayer:
    """Mamba-2 over this rank's heads. Its weights and its states are views of the arena."""

    def __init__(self, spec: Mamba, builder: Builder, cache: LayerCache) -> None:
        self._spec, self._model, self._state = spec, builder.model, LayerState(cache)
        shard, self._all_reduce = builder.model.shard, builder.collectives.all_reduce
        self._heads, self._groups = shard.count(spec.heads), shard.count(spec.groups)
        self._entry, self._out = builder.linear("entry"), builder.linear("out")
        self._taps, self._norm = builder.tensor("taps"), builder.tensor("gated_norm")
        self._taps_bias = builder.tensor("taps.bias") if spec.convolution_bias else None
        self._log_decay, self._step_bias = builder.tensor("log_decay"), builder.tensor("step_bias")
        self._skip = builder.tensor("skip").unsqueeze(1)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, state, width = self._spec, self._state, len(self._taps) + self._heads
        entered = self._entry(x, step.kernels)
        cbx, steps = state.convolve(entered[:, :width], step, self._taps, self._taps_bias)
        steps = softplus(steps + self._step_bias).clamp_(spec.least_step, spec.most_step)
        gates = torch.stack(((steps * self._log_decay.exp()).neg_().exp_(), steps), dim=1)
        scan = step.once("selective_scan", lambda step: step.kernels.selective_scan(state.recurrence(step)))
        read = scan(cbx, gates, state.rows, state.first_row, self._groups).float()
        read.addcmul_(torch.unflatten(cbx[: len(x), -len(self._norm) :], 1, read.shape[1:]), self._skip)
        gated = read.flatten(1).mul_(silu(entered[:, width:].float()))
        return self._out(self._normed(gated).to(x.dtype), step.kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield "selective_scan", partial(trials.selective_scan, self._state.shapes(self._groups, self._heads))

    def _normed(self, x: Tensor) -> Tensor:
        """The RMS norm of each group. Ranks that share a group first add up their sums of squares."""
        spec, shard = self._spec, self._model.shard
        grouped = torch.unflatten(x, 1, (self._groups, -1))
        squares = grouped.square().sum(2)
        if shard.ranks > spec.groups:
            own = shard.span(spec.groups)
            squares = self._all_reduce(pad(squares, (own.start, spec.groups - own.stop)))[:, own]
        means = squares / (spec.heads * spec.head_dim // spec.groups)
        return (
            grouped.mul_(means.add_(self._model.norm_eps).rsqrt_().unsqueeze(2)).flatten(1).mul_(self._norm)
        )
