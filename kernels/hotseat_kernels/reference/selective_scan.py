"""Mamba-2's selective scan in plain torch. It takes a chunk of tokens at a time, as matrix products.

It reads the sequences' lengths on the host, so no CUDA graph can capture it.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_kernels.interface.recurrence import Recurrence

# This many inputs are taken at once: a chunk of one long sequence, or all those of several short ones.
CHUNK = 64
# A stronger decay leaves nothing that float32 could add to a sum, and would make slow subnormal numbers.
_LEAST_LOG_DECAY = -40.0


@dataclass(frozen=True)
class _Batch:
    """Sequences with equally many inputs, and equally many drafts."""

    sequences: Tensor
    # [sequences, 1, 1, 1]: true for those that have no state yet.
    new: Tensor
    # The indices of the inputs, each [sequences, tokens]: the chunks that the state keeps, and the drafts.
    chunks: tuple[Tensor, ...]
    drafts: Tensor


class SelectiveScan:
    """Sorts the sequences of one step into batches once, for all layers."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = step = recurrence
        inputs, device = step.inputs(), step.tables.device
        alike = defaultdict(list)
        for sequence, drafts in enumerate(step.drafts.tolist()):
            if inputs[sequence]:
                alike[len(inputs[sequence]), drafts].append(sequence)
        self._batches = []
        for (count, drafts), sequences in alike.items():
            for members in torch.split(torch.tensor(sequences), max(CHUNK // count, 1)):
                own = torch.tensor([inputs[member] for member in members.tolist()], device=device)
                kept, chosen = count - drafts, members.to(device)
                new = step.starts[chosen].view(-1, 1, 1, 1) == 0
                self._batches.append(_Batch(chosen, new, torch.split(own[:, :kept], CHUNK, 1), own[:, kept:]))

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
        values = qkv.shape[1] - 2 * key_heads * key_dim
        state_rows = step.rows(first_row, values)
        out = qkv.new_empty(len(qkv), heads, values // heads)
        for batch in self._batches:
            rows = state_rows[batch.sequences].flatten()
            state = states.index_select(0, rows).view(-1, key_heads, values // key_heads, key_dim)
            state.masked_fill_(batch.new, 0)
            for chunk in batch.chunks:
                out[chunk] = _advance(state, qkv[chunk].float(), gates[chunk], skip).to(out.dtype)
            states.index_copy_(0, rows, state.view(-1, key_dim))
            if batch.drafts.numel():
                read = _advance(state, qkv[batch.drafts].float(), gates[batch.drafts], skip)
                out[batch.drafts] = read.to(out.dtype)
        return out[: step.tokens]


def _advance(state: Tensor, qkv: Tensor, gates: Tensor, skip: Tensor | None) -> Tensor:
    """Takes a chunk into `state`, and returns what its tokens read, as [sequences, tokens, heads, value_dim].

    A token reads the state from before the chunk, and attends to the chunk's tokens up to itself.
    """
    (sequences, groups, _, key_dim), tokens, heads = state.shape, qkv.shape[1], gates.shape[3]
    # Each [sequences, groups, tokens, key_dim].
    queries, keys = torch.unflatten(qkv[..., : 2 * groups * key_dim], 2, (2, groups, key_dim)).permute(
        2, 0, 3, 1, 4
    )
    # Each [sequences, groups, heads of a group, tokens, 1], and then the values in that order too.
    log_decay, rate = gates.view(sequences, tokens, 2, groups, -1, 1).permute(2, 0, 3, 4, 1, 5)
    plain = torch.unflatten(qkv[..., 2 * groups * key_dim :], 2, (groups, heads // groups, -1)).movedim(1, 3)
    values = plain * rate

    # The sums grow large, so their differences need float64.
    decays = log_decay.clamp(min=_LEAST_LOG_DECAY).double().cumsum(3).contiguous()
    since_start = decays.float().clamp_(min=_LEAST_LOG_DECAY).exp_()
    between = (decays - decays.mT).float().clamp_(_LEAST_LOG_DECAY, 0).exp_()
    read: Tensor = (between * (queries @ keys.mT).tril_().unsqueeze(2)) @ values
    read.addcmul_(torch.unflatten(queries @ state.mT, 3, (heads // groups, -1)).transpose(2, 3), since_start)
    if skip is not None:
        read.addcmul_(plain, skip.view(groups, -1, 1, 1))

    torch.unflatten(state, 2, (heads // groups, -1)).mul_(since_start[..., -1:, :])
    written = (values * between[..., -1:, :].mT).mT.reshape(sequences * groups, -1, tokens)
    state.flatten(0, 1).baddbmm_(written, keys.flatten(0, 1))
    return read.movedim(3, 1).flatten(2, 3)
