"""The attention reference against attention written out, and the measure that all comparisons rest on."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hotseat_kernels.checks.trials import HeadShapes, Trials, distance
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
                visible = slice(max(seen - paging.window, 0) if paging.window else 0, seen)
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
