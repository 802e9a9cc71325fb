"""The gated delta rule in plain torch. It runs in rounds, each of which takes one input of every sequence.

It reads the sequences' lengths on the host, so no CUDA graph can capture it.
"""

from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from hotseat_kernels.interface.recurrence import Recurrence

# The states of this many sequences are copied at once.
BATCH = 64


@dataclass(frozen=True)
class _Batch:
    # The longest comes first, so the sequences that take part in a round are always the first few.
    sequences: Tensor
    # The inputs' indices, round after round, and how many each round has.
    inputs: Tensor
    counts: list[int]
    # For each round, the members whose state is stored after it.
    stores: dict[int, Tensor]


class DeltaRule:
    """Orders the inputs of one step into rounds once, for all layers."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = step = recurrence
        inputs, drafts, device = step.inputs(), step.drafts.tolist(), step.tables.device
        order = sorted((i for i, own in enumerate(inputs) if own), key=lambda i: -len(inputs[i]))
        self._batches = []
        for first in range(0, len(order), BATCH):
            members = order[first : first + BATCH]
            rounds = [
                [at for at in nth if at is not None] for nth in zip_longest(*(inputs[i] for i in members))
            ]
            stores: dict[int, list[int]] = {}
            for member, i in enumerate(members):
                stores.setdefault(len(inputs[i]) - drafts[i] - 1, []).append(member)
            self._batches.append(
                _Batch(
                    torch.tensor(members, device=device),
                    torch.tensor([at for nth in rounds for at in nth], device=device),
                    list(map(len, rounds)),
                    {index: torch.tensor(each, device=device) for index, each in stores.items()},
                )
            )

    def __call__(
        self,
        qkv: Tensor,
        gates: Tensor,
        states: Tensor,
        first_row: int,
        key_heads: int,
        skip: Tensor | None = None,
    ) -> Tensor:
        step, heads, key_dim = self._recurrence, gates.shape[2], states.shape[1]
        value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // heads
        state_rows = step.rows(first_row, heads * value_dim)
        out = qkv.new_empty(len(qkv), heads, value_dim)
        for batch in self._batches:
            x, rows = qkv[batch.inputs].float(), state_rows[batch.sequences]
            qk = x[:, : 2 * key_heads * key_dim].view(len(x), 2, key_heads, 1, key_dim)
            # Each [inputs, heads, 1, key_dim], against states of [sequences, heads, value_dim, key_dim].
            queries, keys = qk.repeat_interleave(heads // key_heads, dim=2).unbind(1)
            values = x[:, 2 * key_heads * key_dim :].view(len(x), heads, value_dim, 1)
            log_decay, rates = gates[batch.inputs, :, :, None, None].unbind(1)
            operands = (queries.mT * key_dim**-0.5, keys, values, log_decay.exp(), rates)
            state = states.index_select(0, rows.flatten()).view(-1, heads, value_dim, key_dim)
            state.masked_fill_(step.starts[batch.sequences].view(-1, 1, 1, 1) == 0, 0)
            reads = []
            rounds = zip(*(part.split_with_sizes(batch.counts) for part in operands), strict=True)
            for index, (q, k, v, keep, rate) in enumerate(rounds):
                state = state[: len(q)].mul_(keep)
                reads.append(state.addcmul_((v - state @ k.mT) * rate, k) @ q)
                if (done := batch.stores.get(index)) is not None:
                    states.index_copy_(0, rows[done].flatten(), state[done].view(-1, key_dim))
            read = torch.cat(reads)
            if skip is not None:
                read.addcmul_(values, skip.view(-1, 1, 1))
            out[batch.inputs] = read.squeeze(3).to(out.dtype)
        return out[: step.tokens]
