"""How the decode kernel's work is split along the keys. `cases.py` has what it computes."""

import random

import pytest
import torch
from msgspec import structs

from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_kernels.checks.trials import TOLERANCE, HeadShapes, Trials, distance
from hotseat_kernels.reference.kernels import REFERENCE
from tests.standins.cuda_process import in_cuda_process
from tests.standins.launches import diverted


@in_cuda_process
def test_one_long_request_among_short_ones_is_shared_by_more_programs_than_a_gpu_has_sms():
    from benchmarks.gpu_step.splits import shares

    found = shares([(1, 100_000)] + [(1, 200)] * 127)
    assert found.programs > 1024 and found.longest < 1200 and found.reads == 1


@in_cuda_process
def test_a_request_with_drafts_is_split_and_reads_each_key_once():
    from benchmarks.gpu_step.splits import shares

    found = shares([(4, 8192)])
    assert (found.programs, found.longest, found.reads) == (1024, 64, 1)


@in_cuda_process
def test_splits_cover_each_key_once_and_their_slots_stay_apart_within_the_booked_scratch():
    from benchmarks.gpu_step.splits import plan_of

    chance = random.Random(0)
    for heads, kv_heads, dim, width in [(32, 8, 128, 1), (8, 1, 256, 4), (64, 4, 64, 33), (9, 9, 512, 2)]:
        lengths = [width + int(2 ** chance.uniform(0, 17)) for _ in range(6)]
        real = [(chance.randint(1, width), length) for length in lengths]
        # With its empty slots, the first batch is more than the plan's kernel reads at once.
        plan, _ = plan_of(
            real[:3] + [(0, 0)] * (260 if width == 1 else 2) + real[3:], heads, kv_heads, dim, width
        )
        rows, slots, merges, token = iter(plan.splits.tolist()), [], [], 0
        for count, length in real:
            own = [first := next(rows), *(next(rows) for _ in range(first[7] - 1))]
            assert {tuple(row[:3]) for row in own} == {(count, token, length)}
            assert [row[4] for row in own] + [length] == [0] + [row[5] for row in own]
            if len(own) > 1:
                slots += [row[6] + each * len(own) for each in range(count) for row in own]
                merges += [[len(own), token + each, first[6] + each * len(own)] for each in range(count)]
            token += count
        assert not any(map(any, rows))
        assert slots == list(range(len(slots))) and 0 < len(slots) <= plan.slots
        assert [row for row in plan.merges.tolist() if row[0]] == merges
        shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim}
        spec = llama_shaped("bfloat16", vocab=8, hidden=8, inner=8, layers=1, **shape)
        booked = spec.layers[0].mixer.reference_scratch(structs.replace(spec, draft_tokens=width - 1), 1, 1)
        assert plan.slots * heads * (dim + 1) * 4 <= booked


@in_cuda_process
def test_a_graphs_empty_slots_change_no_split():
    from benchmarks.gpu_step.splits import plan_of

    def cuts(sequences):
        return [row[4:] for row in plan_of(sequences)[0].splits.tolist() if row[0]]

    assert cuts([(1, 65), (1, 700)]) == cuts([(1, 65), (1, 700)] + [(0, 0)] * 30)


@pytest.mark.parametrize(("heads", "width"), [(1, 2), (4, 4), (16, 33), (71, 5)])
@in_cuda_process
def test_drafts_go_through_the_decode_kernel_for_any_group(heads, width):
    from hotseat_kernels.triton.kernels import TRITON

    shapes, launched = HeadShapes(heads, 1, 16, 16, 32, width=width), []
    trial = Trials(torch.float16, torch.device("cpu")).attention(shapes, [(width, 40), (1, 3), (2, 2)])
    with diverted(lambda kernel, *_: launched.append(kernel.fn.__name__)):
        trial(TRITON)
    assert launched == ["_plan", "_decode", "_merge"]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 4, 33])
def test_a_graph_of_one_long_request_among_short_ones_is_right_and_repeats_bit_for_bit(width):
    from hotseat_kernels.triton.kernels import TRITON

    sequences = [(width, 100_000), (0, 0), *((1 + i % width, 100 + i) for i in range(127))]
    shapes = HeadShapes(32, 8, 128, 16, 32, sinks=True, width=width)
    trial = Trials(torch.bfloat16, torch.device("cuda")).attention(shapes, sequences)
    (eager,) = trial(TRITON)
    assert distance([eager], trial(REFERENCE)) <= TOLERANCE[torch.bfloat16]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (replayed,) = trial(TRITON)
    for _ in range(3):
        replayed.zero_()
        graph.replay()
        assert torch.equal(replayed, eager)
