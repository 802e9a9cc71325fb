"""The residual stream, and the layer that adds a mixer and a feed-forward to it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hotseat_engine.models.feed_forward.layer import build_feed_forward
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.norm import Norm
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.interface import build_mixer
from hotseat_engine.models.stack.spec import PreNorm
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.kernels import Kernels


class ResidualStream:
    """The hidden states of one step's tokens, [tokens, hidden], on their way through the layers.

    One kernel adds an update and takes the next norm. So `add` only holds the update, and `normed` or
    `summed` adds it. Each `add` must be followed by exactly one of those two.
    """

    def __init__(self, embedded: Tensor, residual_scale: float, kernels: Kernels) -> None:
        self.embedded = embedded
        # The sum so far, without the update that is held.
        self.value = torch.zeros_like(embedded)
        self._update, self._scale = embedded, 1.0
        self._residual_scale, self._kernels = residual_scale, kernels

    def add(self, update: Tensor) -> None:
        self._update, self._scale = update, self._residual_scale

    def normed(self, norm: Norm) -> Tensor:
        self.value, normed = norm.of_sum(self.value, self._update, self._scale, self._kernels)
        return normed

    def summed(self) -> Tensor:
        self.value = self.value.add(self._update, alpha=self._scale)
        return self.value

    def add_to_rows(self, rows: Tensor, update: Tensor) -> None:
        """Adds to some tokens at once, and leaves the update that is held."""
        self.value[rows] += update

    def multiply(self, factor: Tensor) -> None:
        """Scales the stream, and the update that is held."""
        self.value, self._update = self.value * factor, self._update * factor


class PreNormLayer:
    """x += mixer(norm(x)), and then x += feed_forward(norm(x)). Each branch is summed over the ranks."""

    def __init__(self, spec: PreNorm, builder: Builder, cache: LayerCache) -> None:
        self._mixer = build_mixer(spec.mixer, builder, cache)
        self._feed_forward = build_feed_forward(spec.mlp, spec.experts, builder)
        self._mixer_norm, self._feed_norm = builder.norm("mixer_norm"), builder.norm("feed_norm")
        self._all_reduce = builder.collectives.all_reduce

    def __call__(self, x: ResidualStream, step: Step) -> None:
        x.add(self._all_reduce(self._mixer(x.normed(self._mixer_norm), step)))
        x.add(self._all_reduce(self._feed_forward(x.normed(self._feed_norm), step.kernels)))

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        yield from self._mixer.checks(trials, max_model_len)
        yield from self._feed_forward.checks(trials)
