"""The trials of a layer with a recurrent state. Their cache is NaN wherever nothing is stored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.recurrence import Convolution, GatedNorm, Recurrence

_Trial = Callable[[Kernels], Sequence[Tensor]]
# A sequence's first position, and how many replays, tokens and drafts it has.
_Extent = tuple[int, int, int, int]


@dataclass(frozen=True)
class StateShapes:
    """The shapes of a layer with a recurrent state. `delta` tells DeltaNet from Mamba-2."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    blocks: int
    block_stride: int
    spare: int
    delta: bool
    taps: int = 4
    biased: bool = False

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def entered(self) -> int:
        """The width of the layer's first product, which has Mamba-2's time steps too."""
        return self.channels + self.values + self.heads * (not self.delta)


class RecurrentTrials:
    """Makes a trial for each of the layer's kernels. `normal` makes a random tensor of a given shape."""

    def __init__(self, normal: Callable[..., Tensor]) -> None:
        self._normal = normal

    def convolution(self, shapes: StateShapes) -> _Trial:
        """The step has a new decode, the most replays and drafts, an empty sequence, and two prefills."""
        spare, heads, channels = shapes.spare, shapes.heads, shapes.channels
        extents = [(0, 0, 1, 0), (spare + 1, spare, 1 + spare, spare), (0, 0, 0, 0)]
        extents += [(9 + spare, spare // 2, 5 + spare, spare // 2), (0, 0, 29, 0)]
        input_rows = math.ceil((channels + heads * (1 + shapes.delta)) / shapes.key_dim)
        entered = self._normal(sum(extent[2] for extent in extents), shapes.entered)
        cache = _Cache(shapes, extents, (shapes.taps - 1 + spare) * input_rows, self._normal)
        rates_and_steps = self._normal(len(entered), 2 * heads) if shapes.delta else None
        layer = Convolution(
            taps=self._normal(channels, shapes.taps).float(),
            bias=self._normal(channels).float() if shapes.biased else None,
            log_decay=self._normal(heads).float(),
            step_bias=self._normal(heads).float() * 3 - 2,
            unit_heads=2 * shapes.key_heads * shapes.delta,
            least_step=1e-3,
            most_step=2.0,
        )
        # The rows of replays that a sequence does not have are not written.
        written = [at for inputs in cache.step.inputs() for at in inputs]

        def trial(kernels: Kernels) -> list[Tensor]:
            states = cache.fresh()
            convolve = kernels.convolution(cache.step)
            qkv, gates = convolve(entered, rates_and_steps, layer, states, cache.first_row)
            return [qkv[written], gates[written], states[cache.rows]]

        return trial

    def scan(self, shapes: StateShapes) -> _Trial:
        """The step has every kind of sequence, and more prefills than run side by side."""
        spare, heads, keys = shapes.spare, shapes.heads, 2 * shapes.key_heads * shapes.key_dim
        # The longest takes the loop over chunks round more often than its pipeline has stages.
        longest, least = 37 if self._normal(1).dtype == torch.float32 else 200, 2 + spare
        extents = [
            (9 + spare, spare // 2, 1, 0),
            (0, 0, 0, 0),
            (5 + spare, spare, 1 + spare, spare),
            (0, 0, longest, 0),
            (7 + spare, spare, least + 3, spare),
            *[(start, 0, least, 0) for start in (1, 0, 3)],
        ]
        cache = _Cache(shapes, extents, shapes.values, self._normal)
        qkv = self._normal(cache.step.tokens + len(extents) * spare, shapes.channels)
        # Neighbouring keys are alike, as in a text, so that the delta rule has something to correct.
        unit = (qkv[:, :keys] + self._normal(keys)).float().view(len(qkv), -1, shapes.key_dim)
        qkv[:, :keys] = normalize(unit, dim=2).flatten(1)
        gates = self._normal(len(qkv), 2, heads).float()
        # Most decays are weak enough for a state to outlast its chunk, and a few leave nothing.
        gates[:, 0] = (gates[:, 0] - 5).exp().where(gates[:, 0] < 2.6, 500).neg()
        gates[:, 1].sigmoid_()
        skip = None if shapes.delta else self._normal(heads).float()

        def trial(kernels: Kernels) -> list[Tensor]:
            states = cache.fresh()
            scan = (kernels.delta_rule if shapes.delta else kernels.selective_scan)(cache.step)
            read = scan(qkv, gates, states, cache.first_row, shapes.key_heads, skip)
            # One head's few numbers, or one row of a state, may cancel to less than their rounding error.
            return [read.flatten(1), states[cache.rows].view(-1, shapes.value_dim * shapes.key_dim)]

        return trial

    def gated_norm(self, shapes: StateShapes, weight_type: torch.dtype, shared: bool) -> _Trial:
        """A group that is `shared` with other ranks takes its mean from all of them."""
        read, entered = self._normal(5, shapes.values), self._normal(5, shapes.entered)
        size = shapes.value_dim if shapes.delta else shapes.values // shapes.key_heads
        weight = self._normal(size if shapes.delta else shapes.values).to(weight_type)
        norm = GatedNorm(weight, 1e-2, size, gate_first=not shapes.delta)
        if shared:
            norm = replace(norm, across_ranks=lambda means: means + 1)
        return lambda kernels: [kernels.gated_norm(read, entered, norm)]


class _Cache:
    """A step, and `count` rows of each sequence's state. They are its last, so it needs no other blocks."""

    def __init__(
        self, shapes: StateShapes, extents: Sequence[_Extent], count: int, normal: Callable[..., Tensor]
    ) -> None:
        self.first_row = shapes.blocks * shapes.block_stride - count
        blocks = shapes.blocks - self.first_row // shapes.block_stride
        shuffled = normal(len(extents) * blocks).argsort(stable=True).view(-1, blocks)
        starts, replays, tokens, drafts = zip(*extents, strict=True)
        self.step = Recurrence(
            query_starts=shuffled.new_tensor([0, *accumulate(tokens)]),
            starts=shuffled.new_tensor(starts),
            replays=shuffled.new_tensor(replays),
            drafts=shuffled.new_tensor(drafts),
            tables=pad(shuffled, (shapes.blocks - blocks, 0)),
            tokens=sum(tokens),
            longest_query=max(tokens),
            spare=shapes.spare,
            taps=shapes.taps,
            block_stride=shapes.block_stride,
        )
        rows = self.step.rows(self.first_row, count)
        # The rows of the sequences that have tokens, and of those that had some before.
        self.rows, self._old = (rows[[i for i, n in enumerate(each) if n]] for each in (tokens, starts))
        self._before = normal(*self._old.shape, shapes.key_dim).float()
        self._shape = (shuffled.numel() * shapes.block_stride, shapes.key_dim)

    def fresh(self) -> Tensor:
        states = self._before.new_full(self._shape, math.nan)
        states[self._old] = self._before
        return states
