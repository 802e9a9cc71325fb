"""The gated delta rule in plain torch: sequences take their turns together, a token at a time.

It reads their lengths on the host.
"""

from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from hotseat_kernels.interface import Recurrence

# The states of this many sequences are copied at once.
BATCH = 64


@dataclass(frozen=True)
class _Batch:
    # The longest first, so that those which have a turn are always the first few.
    sequences: Tensor
    # The inputs, turn after turn, and how many each turn has.
    inputs: Tensor
    counts: list[int]
    # By turn, the members whose state is stored after it.
    stores: dict[int, Tensor]


class DeltaRule:
    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = step = recurrence
        starts, drafts, device = step.query_starts.tolist(), step.drafts.tolist(), step.tables.device
        inputs = [
            [*range(spare := step.tokens + i * step.spare, spare + replays), *range(starts[i], starts[i + 1])]
            for i, replays in enumerate(step.replays.tolist())
        ]
        order = sorted(range(len(inputs)), key=lambda i: -len(inputs[i]))
        self._batches = []
        for first in range(0, len(order), BATCH):
            members = order[first : first + BATCH]
            turns = [
                [at for at in turn if at is not None] for turn in zip_longest(*(inputs[i] for i in members))
            ]
            stores: dict[int, list[int]] = {}
            for member, i in enumerate(members):
                stores.setdefault(len(inputs[i]) - drafts[i] - 1, []).append(member)
            self._batches.append(
                _Batch(
                    torch.tensor(members, device=device),
                    torch.tensor([at for turn in turns for at in turn], device=device),
                    list(map(len, turns)),
                    {turn: torch.tensor(each, device=device) for turn, each in stores.items()},
                )
            )

    def __call__(self, qkv: Tensor, gates: Tensor, states: Tensor, first_row: int, key_heads: int) -> Tensor:
        step, heads, key_dim = self._recurrence, gates.shape[2], states.shape[1]
        value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // heads
        homes = step.rows(first_row, heads * value_dim)
        out = qkv.new_empty(len(qkv), heads, value_dim)
        for batch in self._batches:
            x, rows = qkv[batch.inputs].float(), homes[batch.sequences]
            qk = x[:, : 2 * key_heads * key_dim].view(len(x), 2, key_heads, 1, key_dim)
            qk = qk * (qk.square().sum(4, keepdim=True) + 1e-6).rsqrt()
            # Each [inputs, heads, 1, key_dim], against states of [sequences, heads, value_dim, key_dim].
            queries, keys = qk.repeat_interleave(heads // key_heads, dim=2).unbind(1)
            values = x[:, 2 * key_heads * key_dim :].view(len(x), heads, value_dim, 1)
            each = (
                queries.mT * key_dim**-0.5,
                keys,
                values,
                *gates[batch.inputs, :, :, None, None].unbind(1),
            )
            state = states.index_select(0, rows.flatten()).view(-1, heads, value_dim, key_dim)
            state.masked_fill_(step.starts[batch.sequences].view(-1, 1, 1, 1) == 0, 0)
            reads = []
            turns = zip(*(part.split_with_sizes(batch.counts) for part in each), strict=True)
            for turn, (q, k, v, keep, rate) in enumerate(turns):
                state = state[: len(q)].mul_(keep)
                reads.append(state.addcmul_((v - state @ k.mT) * rate, k) @ q)
                if (done := batch.stores.get(turn)) is not None:
                    states.index_copy_(0, rows[done].flatten(), state[done].view(-1, key_dim))
            out[batch.inputs] = torch.cat(reads).squeeze(3).to(out.dtype)
        return out[: step.tokens]
