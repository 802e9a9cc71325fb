"""Gated DeltaNet, for this rank's heads.

The state never takes in a draft token. The drafts' inputs are kept beside those that the convolution needs.
The next step sees from its start position how many were accepted, and replays those. So rejecting a draft
costs nothing, as with KV.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hotseat_engine.models.cache import StatePlan
from hotseat_engine.models.layers.builder import Builder, LayerCache
from hotseat_engine.models.layers.step import Step
from hotseat_engine.models.mixers.delta_net.spec import DeltaNet
from hotseat_kernels.checks.trials import Check, StateShapes, Trials
from hotseat_kernels.interface import Recurrence


class DeltaNetLayer:
    """Gated DeltaNet over this rank's heads. Its weights and its states are views of the arena."""

    def __init__(self, spec: DeltaNet, builder: Builder, cache: LayerCache) -> None:
        assert cache.plan.state is not None
        self._spec, self._plan, self._state_blocks = spec, cache.plan.state, cache.plan.state_blocks
        self._index, self._states = cache.place, cache.blocks.view(-1, spec.key_dim)
        shard = builder.model.shard
        self._heads, self._key_heads = shard.count(spec.heads), shard.count(spec.key_heads)
        self._entry, self._out = builder.linear("entry"), builder.linear("out")
        self._taps, self._head_norm = builder.tensor("taps"), builder.norm("head_norm")
        self._log_decay, self._decay_bias = builder.tensor("log_decay"), builder.tensor("decay_bias")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, plan, states, channels = self._spec, self._plan, self._states, len(self._taps)
        history = step.once("history", lambda step: _History(step, plan, states))
        # A position's inputs are `width` numbers, which the cache pads to whole rows.
        width, padded = channels + 2 * self._heads, plan.cache.input_rows * spec.key_dim
        entered = self._entry(x, step.kernels)

        # Join the step's inputs to the recent ones, and store those that the next step will need.
        recent_rows = history.recent_rows[self._index]
        recent = states.index_select(0, recent_rows).view(-1, padded)[:, :width].to(x.dtype)
        inputs = torch.cat((x.new_zeros(1, width), entered[:, :width], recent))
        kept = pad(inputs.index_select(0, history.kept).float(), (0, padded - width))
        states.index_copy_(0, recent_rows, kept.view(-1, spec.key_dim))

        own = inputs.index_select(0, history.taps[-1])
        convolved = own[:, :channels] * self._taps[:, -1]
        for tap in range(spec.taps - 1):
            convolved.addcmul_(inputs.index_select(0, history.taps[tap])[:, :channels], self._taps[:, tap])
        b, a = own[:, channels:].float().chunk(2, dim=1)
        keep = softplus(a + self._decay_bias).mul_(self._log_decay.exp()).neg_().exp_()
        qkv, gates = silu(convolved).to(x.dtype), torch.stack((keep, b.sigmoid()), dim=1)
        read = history.delta_rule(qkv, gates, states, plan.first_state_row(self._index), self._key_heads)
        normed = self._head_norm(read, step.kernels).flatten(1)
        return self._out(normed.mul_(silu(entered[:, width:])), step.kernels)

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]:
        shapes = StateShapes(
            key_heads=self._key_heads,
            heads=self._heads,
            key_dim=self._spec.key_dim,
            value_dim=self._spec.value_dim,
            blocks=self._state_blocks,
            block_stride=self._plan.rows_per_block,
            spare=self._plan.spare,
        )
        yield "delta_rule", partial(trials.delta_rule, shapes)
        yield self._head_norm.check(trials)


class _History:
    """The indices that all DeltaNet layers share in one step. Making it advances each state's token count.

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

        recurrence = Recurrence(
            inputs.query_starts,
            starts,
            replays,
            inputs.drafts,
            tables,
            tokens,
            plan.spare,
            plan.rows_per_block,
        )
        self.delta_rule = step.kernels.delta_rule(recurrence)
        recent_rows = recurrence.rows(1, plan.first_state_row(0) - 1).view(sequences, plan.layers, -1)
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
