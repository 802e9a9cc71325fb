"""What the mixers with a recurrent state share: the short convolution, and the replay of accepted drafts.

The state never takes in a draft token. The drafts' inputs are kept beside those that the convolution needs.
The next step sees from its start position how many were accepted, and replays those. So rejecting a draft
costs nothing, as with KV.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from hotseat_engine.models.cache import StatePlan
from hotseat_engine.models.layers.builder import LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_kernels.checks.trials import StateShapes
from hotseat_kernels.interface import Recurrence


class LayerState:
    """One layer's view of the arena: every sequence's recent inputs, and its recurrent state."""

    def __init__(self, cache: LayerCache) -> None:
        assert cache.plan.state is not None
        self._plan, self._blocks, self._index = cache.plan.state, cache.plan.state_blocks, cache.place
        # These two tell a kernel where the layer's states are.
        self.rows = cache.blocks.view(-1, *self._plan.cache.shape)
        self.first_row = self._plan.first_state_row(cache.place)

    def recurrence(self, step: Step) -> Recurrence:
        return self._history(step).recurrence

    def convolve(
        self, entered: Tensor, step: Step, taps: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Takes the step's inputs, [tokens, width], and stores those that the next step will need.

        Returns the SiLU of the convolution of the first `len(taps)` channels, and the other channels in
        float32. Both have a row for each token, and then the rows of the replays.
        """
        history, states, channels = self._history(step), self.rows, len(taps)
        # The cache pads a position's inputs to whole rows.
        width, padded = entered.shape[1], self._plan.cache.input_rows * states.shape[1]
        recent_rows = history.recent_rows[self._index]
        recent = states.index_select(0, recent_rows).view(-1, padded)[:, :width].to(entered.dtype)
        inputs = torch.cat((entered.new_zeros(1, width), entered, recent))
        kept = pad(inputs.index_select(0, history.kept).float(), (0, padded - width))
        states.index_copy_(0, recent_rows, kept.view(-1, states.shape[1]))

        own = inputs.index_select(0, history.taps[-1])
        convolved = own[:, :channels] * taps[:, -1]
        for tap in range(taps.shape[1] - 1):
            convolved.addcmul_(inputs.index_select(0, history.taps[tap])[:, :channels], taps[:, tap])
        if bias is not None:
            convolved += bias
        return silu(convolved).to(entered.dtype), own[:, channels:].float()

    def shapes(self, key_heads: int, heads: int) -> StateShapes:
        """The shapes for a trial of the layer's kernel."""
        return StateShapes(
            key_heads=key_heads,
            heads=heads,
            key_dim=self.rows.shape[1],
            value_dim=self._plan.cache.state_rows // heads,
            blocks=self._blocks,
            block_stride=self._plan.rows_per_block,
            spare=self._plan.spare,
        )

    def _history(self, step: Step) -> "_History":
        return step.once("history", lambda step: _History(step, self._plan, self.rows))


class _History:
    """The indices that all recurrent layers share in a step. Making it advances each state's token count.

    `kept` and `taps` index a layer's joined inputs: a row of zeros, the step's tokens, and all recent inputs.
    """

    def __init__(self, step: Step, plan: StatePlan, states: Tensor) -> None:
        inputs, sequences, tokens = step.inputs, len(step.inputs.lengths), len(step.inputs.tokens)
        self._inputs, self._plan = inputs, plan
        self._starts = starts = inputs.lengths - inputs.query_starts.diff()
        tables, taps = inputs.state_tables.view(sequences, -1), plan.cache.window

        counters, rows = states.view(torch.int32), tables[:, 0] * plan.rows_per_block
        # The counter of a new sequence or of padding is arbitrary, so the replays are clamped to their range.
        replays = (starts - counters.index_select(0, rows)[:, 0]).clamp_(0, plan.spare).minimum(starts)
        # How many tokens each state has taken in before this step, and will have after it.
        self._taken, taking = starts - replays, inputs.lengths - inputs.drafts
        counters.index_copy_(0, rows, taking.int().unsqueeze(1).expand(-1, states.shape[1]))

        self.recurrence = Recurrence(
            inputs.query_starts,
            starts,
            replays,
            inputs.drafts,
            tables,
            tokens,
            plan.spare,
            plan.rows_per_block,
        )
        recent_rows = self.recurrence.rows(1, plan.first_state_row(0) - 1).view(sequences, plan.layers, -1)
        # [layers, rows]: the rows of the cache that hold the recent inputs.
        self.recent_rows = recent_rows.transpose(0, 1).flatten(1)

        indices, recent = self._count(sequences).unsqueeze(1), self._count(plan.recent)
        # [sequences * recent]: the inputs that will be the recent ones after this step.
        self.kept = self._find(indices, taking.unsqueeze(1) + recent - (taps - 1)).flatten()
        owners = torch.searchsorted(inputs.query_starts, self._count(tokens), right=True) - 1
        owners = torch.cat((owners, indices.expand(-1, plan.spare).flatten()))
        positions = torch.cat(
            (inputs.positions, (self._taken.unsqueeze(1) + self._count(plan.spare)).flatten())
        )
        # [taps, tokens + sequences * spare]: what each token and each replay convolves, its own input last.
        self.taps = self._find(owners, positions + self._count(taps).unsqueeze(1) - (taps - 1))

    def _find(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """The index of each position among the joined inputs. One outside its sequence gets the zeros."""
        inputs, plan, starts = self._inputs, self._plan, self._starts[sequences]
        new = inputs.query_starts[sequences] + positions - starts
        old = (
            len(inputs.tokens)
            + sequences * plan.recent
            + positions
            - self._taken[sequences]
            + plan.cache.window
            - 1
        )
        exists = (positions >= 0) & (positions < inputs.lengths[sequences])
        return (1 + new.where(positions >= starts, old)) * exists

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._starts.device)
