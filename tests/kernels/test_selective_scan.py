"""The selective scan's reference, which works in chunks, against the recurrence written out."""

import pytest
import torch

from hotseat_kernels.checks.trials import distance
from hotseat_kernels.interface.recurrence import Recurrence
from hotseat_kernels.reference.kernels import REFERENCE

GROUPS, HEADS, KEYS, VALUES, SPARE = 2, 4, 6, 5, 2


@pytest.mark.parametrize("strength", [0.01, 1, 300], ids="decays of {}".format)
def test_chunks_give_what_one_token_after_another_does(strength):
    torch.manual_seed(0)
    # Each sequence's tokens, replays and drafts. There are more decodes than one batch holds.
    counts, replays, drafts = torch.tensor(
        [(1, 0, 0)] * 70 + [(3, 2, 2), (3, 1, 2), (66, 0, 2), (150, 0, 0)]
    ).T
    tokens, sequences = int(counts.sum()), torch.arange(len(counts))
    query_starts = torch.cat((counts.new_zeros(1), counts.cumsum(0)))
    tables = sequences.unsqueeze(1)
    step = Recurrence(
        query_starts, sequences % 73, replays, drafts, tables, tokens, 150, SPARE, 4, HEADS * VALUES
    )
    qkv = torch.randn(tokens + len(counts) * SPARE, 2 * GROUPS * KEYS + HEADS * VALUES)
    gates = torch.rand(len(qkv), 2, HEADS)
    gates[:, 0] = -strength * gates[:, 0] ** 4
    states = torch.randn(len(counts), HEADS, VALUES, KEYS)

    reads, kept = torch.empty(len(qkv), HEADS, VALUES), torch.empty_like(states)
    for sequence, inputs in enumerate(step.inputs()):
        state = states[sequence].double() * bool(step.starts[sequence])
        for at in inputs:
            q, k = qkv[at, : 2 * GROUPS * KEYS].view(2, GROUPS, 1, KEYS).repeat_interleave(2, dim=1)
            log_decay, rate = gates[at].view(2, HEADS, 1, 1)
            state = log_decay.exp() * state + rate * qkv[at, 2 * GROUPS * KEYS :].view(HEADS, VALUES, 1) * k
            reads[at] = (state * q).sum(2)
            if at == inputs[-1 - drafts[sequence]]:
                kept[sequence] = state

    read = REFERENCE.selective_scan(step)(qkv, gates, states.view(-1, KEYS), 0, GROUPS)
    assert distance([read.flatten(1), states], [reads[:tokens].flatten(1), kept]) < 1e-5
