"""Mamba-2's sizes, tensors and state. The ranks divide its heads, and each holds the groups of its own."""

import math
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from hotseat_engine.models.cache import StateCache
from hotseat_engine.models.scope import CommonSpec, Scope
from hotseat_engine.models.tensors import Shard, Weight


class MambaNames(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint's names, within a layer."""

    # These are modules.
    entry: str
    convolution: str
    norm: str
    out: str
    # These are tensors.
    log_decay: str
    step_bias: str
    skip: str


class Mamba(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """A short convolution over the inputs, and then a decaying matrix for each head in place of KV.

    B writes to the state as a key does, and C reads it as a query does. A group's heads share both.
    """

    implementation: ClassVar[str] = "hotseat_engine.models.mixers.mamba.layer:MambaLayer"

    names: MambaNames
    groups: int
    heads: int
    head_dim: int
    state_dim: int
    # The convolution spans this many positions.
    taps: int
    convolution_bias: bool
    projection_bias: bool
    # The bounds of the time step, where None means that there is none.
    least_step: float
    most_step: float | None

    def __post_init__(self) -> None:
        if self.groups < 1 or self.heads % self.groups:
            raise ValueError(f"{self.groups} Mamba groups do not divide {self.heads} Mamba heads")

    @property
    def constants(self) -> tuple[tuple[float, ...], ...]:
        return ()

    def channels(self, shard: Shard) -> int:
        """The width of this rank's convolution, which covers C, B and x."""
        return 2 * shard.count(self.groups) * self.state_dim + shard.count(self.heads) * self.head_dim

    def weights(self, scope: Scope) -> Iterator[Weight]:
        """The checkpoint's rows are z, x, B, C and the time steps. The image has C, B, x, the steps and z."""
        names, shard = self.names, scope.model.shard
        inner, keys = self.heads * self.head_dim, self.groups * self.state_dim
        heads, groups, own = shard.span(self.heads), shard.span(self.groups), shard.span(inner)
        own_keys = slice(groups.start * self.state_dim, groups.stop * self.state_dim)
        # This rank's C, B and x among the channels of the checkpoint's convolution.
        channels = inner + 2 * keys
        cbx = [_after(inner + keys, own_keys), _after(inner, own_keys), own]
        rows = [*(_after(inner, cut) for cut in cbx), _after(inner + channels, heads), own]
        entry = [scope.rows(names.entry, (inner + channels + self.heads,), cut) for cut in rows]
        yield from scope.column_parallel("entry", entry, bias=self.projection_bias)

        taps = [scope.part(f"{names.convolution}.weight", (channels, 1, self.taps), cut) for cut in cbx]
        yield scope.weight("taps", (self.channels(shard), self.taps), "float32", taps)
        if self.convolution_bias:
            biases = [scope.part(f"{names.convolution}.bias", (channels,), cut) for cut in cbx]
            yield scope.weight("taps.bias", (self.channels(shard),), "float32", biases)

        for name, part in {
            "log_decay": scope.part(names.log_decay, (self.heads,), heads),
            "step_bias": scope.part(names.step_bias, (self.heads,), heads),
            "skip": scope.part(names.skip, (self.heads,), heads),
            "gated_norm": scope.part(f"{names.norm}.weight", (inner,), own),
        }.items():
            yield scope.weight(name, (part.elements,), "float32", [part])
        yield from scope.row_parallel("out", names.out, inner, bias=self.projection_bias)

    def divided(self, shard: Shard) -> dict[str, int]:
        """Several ranks may share a group, as they may share a key-value head."""
        return {"Mamba heads": self.heads} | (
            {"Mamba groups": self.groups} if shard.ranks % self.groups else {}
        )

    def cache(self, model: CommonSpec) -> StateCache:
        """Each head's state is a [head_dim, state_dim] matrix. A position's inputs are all but z."""
        heads = model.shard.count(self.heads)
        return StateCache(
            shape=(self.state_dim,),
            dtype="float32",
            window=self.taps,
            state_rows=heads * self.head_dim,
            input_rows=math.ceil((self.channels(model.shard) + heads) / self.state_dim),
        )

    def width(self, model: CommonSpec) -> int:
        # The reference kernels work in float32, so each number counts twice. That also leaves room for the
        # chunks' scores on a GPU, which take 64 numbers for a token's head.
        return 2 * self.channels(model.shard)

    def reference_scratch(self, model: CommonSpec, max_model_len: int, max_num_seqs: int) -> int:
        """The reference convolution copies every sequence's recent inputs.

        The reference scan copies up to 64 states, and holds the decays between each two of 64 tokens.
        """
        heads = model.shard.count(self.heads)
        recent = 16 * (self.taps + model.draft_tokens) * self.channels(model.shard)
        state = 8 * heads * self.head_dim * self.state_dim
        return max_num_seqs * recent + min(max_num_seqs, 64) * state + 24 * heads * 64**2


def _after(start: int, cut: slice) -> slice:
    return slice(start + cut.start, start + cut.stop)
