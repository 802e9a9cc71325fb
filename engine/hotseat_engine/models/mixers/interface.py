"""What a mixer provides: a `MixerSpec`, which needs no torch, and its `MixerLayer`."""

import pkgutil
from collections.abc import Iterator
from typing import ClassVar, Protocol

from torch import Tensor

from hotseat_engine.models.cache import PagedCache, StateCache
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import Shard, Weight
from hotseat_kernels.checks.trials import Check, Trials


class MixerSpec(Protocol):
    """A frozen, tagged msgspec struct with the mixer's sizes and the checkpoint's names for its tensors."""

    # Its `MixerLayer`, as "module:class". The class is called with the spec, a `Builder` and a `LayerCache`.
    implementation: ClassVar[str]

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        """Tables of float32 numbers that the layer needs on the device, and that no checkpoint holds."""

    def weights(self, scope: Scope) -> Iterator[Weight]:
        """This rank's tensors."""

    def divided(self, shard: Shard) -> dict[str, int]:
        """The counts that the number of ranks must divide, by the words that an error uses for them."""

    def cache(self, model: CommonSpec) -> PagedCache | StateCache:
        """What the layer keeps between steps on this rank."""

    def width(self, model: CommonSpec) -> int:
        """The size of its widest activation for one token, in numbers of the model's dtype."""

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The most bytes that its reference kernels need, beyond the activations of the step's tokens."""


class MixerLayer(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Writes the step's cache entries, and returns this rank's term of the update, [tokens, hidden].

        It must not read a tensor on the host, or no CUDA graph could capture it.
        """

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        """A check for each way in which the layer launches a kernel, apart from its linear layers."""


def build_mixer(spec: MixerSpec, builder: Builder, cache: LayerCache) -> MixerLayer:
    layer: MixerLayer = pkgutil.resolve_name(spec.implementation)(spec, builder, cache)
    return layer
