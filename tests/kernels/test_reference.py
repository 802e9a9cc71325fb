"""The attention reference against attention written out, and the measure that all comparisons rest on."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotseat_kernels.checks.trials import HeadShapes, Trials, distance
from hotseat_kernels.interface.attention import PackedHeads
from hotseat_kernels.reference.attention import BATCH_ROWS
from hotseat_kernels.reference.kernels import REFERENCE

SHAPES = HeadShapes(6, 2, 8, 16, 64)


def written_out(paging):
    def attend(queries, keys, values, scale, cap, sinks, kv_scales):
        out = []
        for i, length in enumerate(paging.lengths.tolist()):
            table = paging.tables[paging.table_starts[i] :].tolist()
            rows = [table[p // 16] * paging.block_stride + p % 16 for p in range(length)]
            k, v = (x[rows].repeat_interleave(3, dim=1) for x in (keys, values))
            own = queries[paging.query_starts[i] : paging.query_starts[i + 1]]
            for seen, q in enumerate(own, start=length - len(own) + 1):
                end = seen if paging.last_seen is None else paging.last_seen[len(out)] + 1
                visible = slice(max(seen - paging.window, 0) if paging.window else 0, end)
                scores = (k[visible] * q).sum(2, keepdim=True) * scale
                powers = (cap * (scores / cap).tanh() if cap else scores).exp()
                weights = powers / (powers.sum(0) + (0 if sinks is None else sinks.exp()[:, None]))
                out.append((weights * v[visible]).sum(0))
        return torch.stack(out)

    return attend


@pytest.mark.parametrize(
    ("seed", "window", "cap", "sinks"),
    [
        (0, 0, 0, False),
        (1, 0, 0, False),
        (2, 0, 1.5, False),
        (3, 5, 0, False),
        (4, 150, 2, False),
        (5, 0, 0, True),
        (6, 9, 2, True),
    ],
)
def test_reference_attends_as_the_formula_says_with_nan_in_every_unwritten_row(seed, window, cap, sinks):
    draw = random.Random(seed)
    decodes = [(1, draw.choice([1, 16, 17, draw.randint(1, 3000)])) for _ in range(draw.randint(0, 20))]
    prefills = [(count, count + draw.choice([0, 1, 77])) for count in draw.sample([2, 127, 128, 129, 300], 2)]
    trial = Trials(torch.float32, torch.device("cpu")).attention(
        replace(SHAPES, window=window, cap=cap, sinks=sinks), decodes + prefills
    )
    assert distance(trial(REFERENCE), trial(replace(REFERENCE, attention=written_out))) < 1e-5


@pytest.mark.parametrize("window", [0, 9])
def test_a_token_of_a_span_sees_to_its_end_and_its_window_counts_from_itself(window):
    trial = Trials(torch.float32, torch.device("cpu")).attention(
        replace(SHAPES, window=window, spans=True), [(1, 30), (140, 160), (7, 7)]
    )
    assert distance(trial(REFERENCE), trial(replace(REFERENCE, attention=written_out))) < 1e-5


def packed_written_out(packing):
    def attend(qkv, heads, rotation, norms, sinks, biases):
        out = []
        for start, stop in pairwise(packing.starts.tolist()):
            q, k, v = qkv[start:stop].double().view(-1, 10, 8).split((6, 2, 2), dim=1)
            scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(3, dim=1)) * heads.scale
            scores = heads.cap * (scores / heads.cap).tanh() if heads.cap else scores
            ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
            scores += 0 if biases is None else biases[:, ahead.clamp(-4, 4) + 4]
            powers = scores.exp() * (ahead.abs() < (packing.window or math.inf))
            powers *= (ahead <= 0) | (not packing.causal)
            weights = powers / (powers.sum(2, True) + (0 if sinks is None else sinks.exp()[:, None, None]))
            out.append(torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(3, dim=1)).flatten(1))
        return torch.cat(out)

    return attend


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [0, 1, 37, 150])
@pytest.mark.parametrize(("cap", "sinks", "reach"), [(0, False, 0), (0, False, 4), (1.5, True, 4)])
def test_reference_attends_within_packed_sequences_as_the_formula_says(causal, window, cap, sinks, reach):
    trial = Trials(torch.float32, torch.device("cpu")).packed_attention(
        PackedHeads(6, 2, 8, 1.0, cap), causal, window, sinks=sinks, reach=reach, lengths=(1, 160, 37, 38)
    )
    assert distance(trial(REFERENCE), trial(replace(REFERENCE, packed_attention=packed_written_out))) < 1e-5


def test_reference_gathers_a_bounded_part_of_many_long_sequences_at_a_time():
    gathered = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if operation is torch.ops.aten.index_select.default:
                gathered.append(len(result))
            return result

    trial = Trials(torch.float32, torch.device("cpu")).attention(SHAPES, [(1, 1000)] * 256)
    with Watch():
        trial(REFERENCE)
    assert BATCH_ROWS // 2 < max(gathered) <= BATCH_ROWS


def test_distance_shows_one_wrong_row_among_many_and_any_nan():
    truth = torch.ones(1000, 4)
    result = truth.clone()
    assert distance([result], [truth]) == 0
    result[500] = 0
    assert distance([result], [truth]) == 1
    result[0, 0] = math.nan
    assert distance([result], [truth]) == math.inf
