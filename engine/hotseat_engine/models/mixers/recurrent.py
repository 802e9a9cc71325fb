"""What the mixers with a recurrent state share: its place in the arena, and the replay of accepted drafts.

The state never takes in a draft token. The drafts' inputs are kept beside those that the convolution needs.
The next step sees from its start position how many were accepted, and replays those. So rejecting a draft
costs nothing, as with KV.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hotseat_engine.models.layers.builder import LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_kernels.checks.recurrent import StateShapes
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.interface.recurrence import Convolution, GatedNorm, Recurrence


class RecurrentCore:
    """All that lies between a recurrent mixer's products: the convolution, the scan and the gated norm.

    It is Mamba-2's if it has a `skip`, and otherwise DeltaNet's. Its states are views of the arena.
    """

    def __init__(
        self,
        cache: LayerCache,
        convolution: Convolution,
        norm: GatedNorm,
        key_heads: int,
        skip: Tensor | None = None,
    ) -> None:
        assert cache.plan.state is not None
        self._plan, self._blocks, self._layer = cache.plan.state, cache.plan.state_blocks, cache.place
        self._states = cache.blocks.view(-1, *self._plan.cache.shape)
        self._convolution, self._norm, self._key_heads, self._skip = convolution, norm, key_heads, skip
        self._scan = "delta_rule" if skip is None else "selective_scan"

    def __call__(self, entered: Tensor, rates_and_steps: Tensor | None, step: Step) -> Tensor:
        plan, states, recurrence = self._plan, self._states, step.once("recurrence", self._advance)
        convolve = step.once("convolution", lambda step: step.kernels.convolution(recurrence))
        scan = step.once(self._scan, lambda step: getattr(step.kernels, self._scan)(recurrence))
        qkv, gates = convolve(
            entered, rates_and_steps, self._convolution, states, plan.first_recent_row(self._layer)
        )
        read = scan(qkv, gates, states, plan.first_state_row(self._layer), self._key_heads, self._skip)
        return step.kernels.gated_norm(read.flatten(1), entered, self._norm)

    def checks(self, trials: Trials) -> Iterator[Check]:
        plan, norm, heads = self._plan, self._norm, len(self._convolution.log_decay)
        shapes = StateShapes(
            key_heads=self._key_heads,
            heads=heads,
            key_dim=self._states.shape[1],
            value_dim=plan.cache.state_rows // heads,
            blocks=self._blocks,
            block_stride=plan.rows_per_block,
            spare=plan.spare,
            delta=self._skip is None,
            taps=plan.cache.window,
            biased=self._convolution.bias is not None,
        )
        shared = norm.across_ranks is not None
        yield "convolution", partial(trials.recurrent.convolution, shapes)
        yield self._scan, partial(trials.recurrent.scan, shapes)
        yield "gated_norm", partial(trials.recurrent.gated_norm, shapes, norm.weight.dtype, shared)

    def _advance(self, step: Step) -> Recurrence:
        """Describes the step to all recurrent layers, and advances each state's count of tokens."""
        inputs, plan = step.inputs, self._plan
        starts = inputs.lengths - inputs.query_starts.diff()
        tables = inputs.state_tables.view(len(starts), -1)
        counters, rows = self._states.view(torch.int32), tables[:, 0] * plan.rows_per_block
        # The counter of a new sequence or of padding is arbitrary, so the replays are clamped to their range.
        replays = (starts - counters.index_select(0, rows)[:, 0]).clamp_(0, plan.spare).minimum(starts)
        taken = (inputs.lengths - inputs.drafts).int()
        counters.index_copy_(0, rows, taken.unsqueeze(1).expand(-1, counters.shape[1]))
        return Recurrence(
            inputs.query_starts,
            starts,
            replays,
            inputs.drafts,
            tables,
            tokens=len(inputs.tokens),
            longest_query=inputs.longest_query,
            spare=plan.spare,
            taps=plan.cache.window,
            block_stride=plan.rows_per_block,
        )
