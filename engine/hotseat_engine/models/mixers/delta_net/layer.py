"""Gated DeltaNet, for this rank's heads.

A state takes in no draft. It keeps their inputs beside those that the convolution needs, and the next step
replays as many as its start shows to have been accepted. So a rejection costs nothing, as with KV.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hotseat_engine.models.block_plan import StatePlan
from hotseat_engine.models.layers.linear import Linear, Tensors
from hotseat_engine.models.layers.step import Step
from hotseat_kernels.interface import Recurrence


class _History:
    """Finds positions among a layer's inputs: a row of zeros, the step's tokens, and all recent inputs."""

    def __init__(self, step: Step, plan: StatePlan, states: Tensor) -> None:
        inputs, sequences, tokens = step.inputs, len(step.inputs.lengths), len(step.inputs.tokens)
        self._inputs, self._plan = inputs, plan
        self._starts = starts = inputs.lengths - inputs.query_starts.diff()
        tables = inputs.state_tables.view(sequences, -1)

        counters, rows = states.view(torch.int32), tables[:, 0] * plan.rows_per_block
        # A new sequence or padding finds anything there, so it is clamped to what can be.
        replays = (starts - counters.index_select(0, rows)[:, 0]).clamp_(0, plan.spare).minimum(starts)
        self._taken, taking = starts - replays, inputs.lengths - inputs.drafts
        counters.index_copy_(0, rows, taking.int().unsqueeze(1).expand(-1, plan.width))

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
        homes = recurrence.rows(1, plan.first_matrix_row(0) - 1).view(sequences, plan.layers, -1)
        # [layers, rows]: where the recent inputs are.
        self.homes = homes.transpose(0, 1).flatten(1)

        each, recent = self._count(sequences).unsqueeze(1), self._count(plan.recent)
        # [sequences * recent]: what will be recent after this step.
        self.kept = self._find(each, taking.unsqueeze(1) + recent - (plan.taps - 1)).flatten()
        owners = torch.searchsorted(inputs.query_starts, self._count(tokens), right=True) - 1
        owners = torch.cat((owners, each.expand(-1, plan.spare).flatten()))
        positions = torch.cat(
            (inputs.positions, (self._taken.unsqueeze(1) + self._count(plan.spare)).flatten())
        )
        # [taps, tokens + sequences * spare]: what each token and each replay convolves, its own input last.
        self.taps = self._find(owners, positions + self._count(plan.taps).unsqueeze(1) - (plan.taps - 1))

    def _find(self, sequences: Tensor, positions: Tensor) -> Tensor:
        inputs, plan, starts = self._inputs, self._plan, self._starts[sequences]
        new = inputs.query_starts[sequences] + positions - starts
        old = (
            len(inputs.tokens) + sequences * plan.recent + positions - self._taken[sequences] + plan.taps - 1
        )
        exists = (positions >= 0) & (positions < inputs.lengths[sequences])
        return (1 + new.where(positions >= starts, old)) * exists

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._starts.device)


class DeltaNetLayer:
    def __init__(self, tensors: Tensors, plan: StatePlan, index: int, cache: Tensor, eps: float) -> None:
        """`index` counts the layers with a state."""
        self.plan, self.head_norm = plan, tensors["head_norm"]
        self._index, self._eps = index, eps
        self._states = cache.view(torch.float32).view(-1, plan.width)
        self._entry, self._out = Linear(tensors, "entry"), Linear(tensors, "out")
        self._taps, self._log_decay = tensors["taps"], tensors["log_decay"]
        self._decay_bias = tensors["decay_bias"]
        self.heads = len(self._log_decay)
        self.key_heads = (len(self._taps) - plan.matrix_rows) // (2 * plan.width)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """This rank's term of the update."""
        plan, states, channels = self.plan, self._states, len(self._taps)
        history = step.once("history", lambda step: _History(step, plan, states))
        homes, width, room = (
            history.homes[self._index],
            channels + 2 * self.heads,
            plan.input_rows * plan.width,
        )
        entered = self._entry(x, step.kernels)
        recent = states.index_select(0, homes).view(-1, room)[:, :width].to(x.dtype)
        inputs = torch.cat((x.new_zeros(1, width), entered[:, :width], recent))
        kept = pad(inputs.index_select(0, history.kept).float(), (0, room - width))
        states.index_copy_(0, homes, kept.view(-1, plan.width))

        own = inputs.index_select(0, history.taps[-1])
        convolved = own[:, :channels] * self._taps[:, -1]
        for tap in range(plan.taps - 1):
            convolved.addcmul_(inputs.index_select(0, history.taps[tap])[:, :channels], self._taps[:, tap])
        b, a = own[:, channels:].float().chunk(2, dim=1)
        keep = softplus(a + self._decay_bias).mul_(self._log_decay.exp()).neg_().exp_()
        qkv, gates = silu(convolved).to(x.dtype), torch.stack((keep, b.sigmoid()), dim=1)
        read = history.delta_rule(qkv, gates, states, plan.first_matrix_row(self._index), self.key_heads)
        normed = step.kernels.norm(read, self.head_norm, self._eps).flatten(1)
        return self._out(normed.mul_(silu(entered[:, width:])), step.kernels)
