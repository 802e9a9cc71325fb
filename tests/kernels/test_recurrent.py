"""The chunked scans in Triton's interpreter, on the numbers that are hardest for them."""

import math
from itertools import accumulate
from unittest import mock

import torch
from torch.nn.functional import normalize

from hotseat_kernels.checks.trials import TOLERANCE, distance
from hotseat_kernels.interface.recurrence import Recurrence
from hotseat_kernels.reference.kernels import REFERENCE
from tests.standins.cuda_process import in_cuda_process

KEYS, VALUES, TOKENS = 16, 8, 130


def operands(tokens=TOKENS):
    """One head's queries, keys and values, its gates, and its state."""
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, tokens, KEYS), dim=2)
    gates = torch.stack((-torch.rand(tokens) / 100, torch.rand(tokens)), dim=1).unsqueeze(2)
    return q, k, torch.randn(tokens, VALUES), gates, torch.randn(VALUES, KEYS)


def scanned(kernel, qkv, gates, state, counts):
    """What the tokens read, and the states that sequences with these counts of them leave."""
    zeros, tables = torch.zeros(len(counts), dtype=torch.int64), torch.arange(len(counts)).unsqueeze(1)
    query_starts = torch.tensor([0, *accumulate(counts)])
    step = Recurrence(query_starts, zeros + 1, zeros, zeros, tables, len(qkv), max(counts), 0, 4, VALUES)
    states = state.repeat(len(counts), 1)
    return kernel(step)(qkv, gates, states, 0, 1).flatten(1), states.view(len(counts), -1)


def assert_matches(name, dtype, q, k, v, gates, state):
    from hotseat_kernels.triton.kernels import TRITON

    qkv = torch.cat((q, k, v), dim=1).to(dtype)
    results = (
        scanned(getattr(kernels, name), qkv, gates, state, [len(q)]) for kernels in (TRITON, REFERENCE)
    )
    assert distance(*results) <= TOLERANCE[dtype]


@in_cuda_process
def test_the_solve_holds_when_keys_repeat_and_nothing_decays():
    from hotseat_kernels.triton import tiles

    _, k, v, gates, state = operands()
    gates[:, 0], gates[:, 1] = 0, 1
    same = k[:1].expand_as(k)
    # Hopper's chunks have 64 inputs, and other GPUs' have 32.
    for chunk in (64, 32):
        with mock.patch.object(tiles, "chunks", return_value=tiles.Tiles(16, chunk, 4, 3)):
            assert_matches("delta_rule", torch.float16, same, same, v, gates, state)


@in_cuda_process
def test_a_decay_to_nothing_does_not_swamp_the_weak_ones_after_it():
    q, k, v, gates, state = operands(40)
    gates[[0, 1, 2, 15, 16, 33], 0, 0] = torch.tensor([-1e6, -math.inf, -300, -1e30, -90, -math.inf])
    for name in ("delta_rule", "selective_scan"):
        assert_matches(name, torch.float32, q, k, v, gates, state)


@in_cuda_process
def test_a_state_may_outgrow_the_activations_type():
    q, k, v, gates, state = operands()
    assert_matches("selective_scan", torch.float16, q / 100, k, v, gates, state * 1e6)


@in_cuda_process
def test_a_sequence_gets_the_same_bits_alone_and_among_others():
    from hotseat_kernels.triton.kernels import TRITON

    counts = [1, 0, 3, 70, 1]
    q, k, v, gates, state = operands(sum(counts))
    qkv = torch.cat((q, k, v), dim=1).half()
    reads, states = scanned(TRITON.delta_rule, qkv, gates, state, counts)
    assert torch.equal(states[1], state.flatten())
    for sequence, own in ((3, slice(4, 74)), (4, slice(74, 75))):
        read, left = scanned(TRITON.delta_rule, qkv[own], gates[own], state, [counts[sequence]])
        assert torch.equal(read, reads[own]) and torch.equal(left[0], states[sequence])
