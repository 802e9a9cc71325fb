"""The sampler's Triton kernels pick the reference's tokens, in few launches, and compile for real GPUs."""

import math
import random
from unittest import mock

import pytest
import torch

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.worker.sampling.sampler import draw, sample
from hotseat_kernels.checks.sampling import sampling_trial
from hotseat_kernels.triton.kernels import TRITON
from hotseat_kernels.triton.tiles import Tiles
from tests.standins.counting import counted
from tests.standins.cuda_process import in_cuda_process
from tests.standins.launches import compiled_for, specializations

INF, NAN = math.inf, math.nan


def hard_rows(count, vocab, dtype):
    """Rows that are flat or peaked, full of ties or mostly masked, each with its own way of sampling."""
    chance, logits = random.Random(0), torch.randn(count, vocab, generator=torch.Generator().manual_seed(0))
    samplings = []
    for row in logits:
        row *= chance.choice([0, 0.1, 1, 1, 4])
        if chance.random() < 0.3:
            row.round_()
        if chance.random() < 0.3:
            row[chance.sample(range(vocab), int(vocab * chance.choice([0.5, 0.99])))] = -INF
        temperature, top_p = chance.choice([0, 0.5, 1, 5, 5]), chance.choice([1, 1, 0.91, 0.37, 0.011])
        top_k, min_p = chance.choice([0, 0, 2, 20, vocab // 2]), chance.choice([0, 0, 0.1])
        samplings.append(SamplingParams(temperature, top_p, top_k, chance.getrandbits(63), min_p))
    return logits.to(dtype), samplings, list(range(count))


def assert_picks_as_the_reference(logits, samplings, positions, device="cpu"):
    picks = draw(logits.to(device), samplings, positions, TRITON)
    assert picks.read() == sample(logits, samplings, positions)
    assert all(0 <= token < logits.shape[1] for token in picks.tokens.tolist())


def edge_rows():
    rows = [
        ([1.0, NAN, 2.0], SamplingParams(1.0, top_p=0.5)),
        ([1.0, INF, 2.0], SamplingParams(1.0)),
        ([-INF, -INF, -INF], SamplingParams(1.0, top_k=2)),
        ([1.0, 2.0, 2.0], SamplingParams()),
        ([1.0, 2.0, 2.0], SamplingParams(1.0, top_p=1e-300)),
        ([-INF, -INF, -5.0], SamplingParams(INF, top_p=0.99, top_k=2)),
        ([-3e38, 3e38, 0.0], SamplingParams(2e-6, top_k=2)),
        ([-0.0, 1e-42, 0.0], SamplingParams(1.0, top_k=2, min_p=1.0, seed=1)),
    ]
    logits, samplings = zip(*rows, strict=True)
    return torch.tensor(logits), list(samplings), [0] * len(rows)


@in_cuda_process
def test_rows_of_several_parts_get_the_references_tokens():
    # Smaller tiles take a small vocabulary through every loop.
    with mock.patch("hotseat_kernels.triton.tiles.sampling", lambda: Tiles(1, 256, 8, 1)):
        assert_picks_as_the_reference(*hard_rows(10, 601, torch.float16))


@pytest.mark.long
@pytest.mark.parametrize(("rows", "vocab"), [(2, 1), (40, 17), (12, 9001), (2, 262144)])
@in_cuda_process
def test_vocabularies_of_any_size_get_the_references_tokens(rows, vocab):
    assert_picks_as_the_reference(*hard_rows(rows, vocab, torch.float32))


@in_cuda_process
def test_extreme_and_broken_rows_get_the_references_tokens():
    assert_picks_as_the_reference(*edge_rows())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "vocab"), [(1, 128256), (256, 49159), (64, 262144)])
def test_a_gpu_picks_the_references_tokens_and_repeats_them(rows, vocab, dtype):
    logits, samplings, positions = hard_rows(rows, vocab, dtype)
    picks = sample(logits.cuda(), samplings, positions, TRITON)
    assert picks == sample(logits.cuda(), samplings, positions, TRITON)
    # Rounding may move a cut by one token, and that token may win.
    expected = sample(logits, samplings, positions)
    assert sum(ours != theirs for ours, theirs in zip(picks, expected, strict=True)) <= rows // 64


@pytest.mark.gpu
def test_a_gpu_picks_the_references_tokens_for_extreme_and_broken_rows():
    assert_picks_as_the_reference(*edge_rows(), device="cuda")


@pytest.mark.parametrize("rows", [1, 256])
def test_any_mix_takes_at_most_seven_launches_and_reads_nothing_back(rows):
    """On the meta device a read raises."""
    logits = torch.empty(rows, 262144, dtype=torch.bfloat16, device="meta")
    mix = [SamplingParams(1.0, 0.9, 50, min_p=0.1), SamplingParams(), SamplingParams(1.0, top_p=0.9)]
    for samplings, expected in ([SamplingParams()], 2), ([SamplingParams(1.0, min_p=0.1)], 3), (mix, 7):
        with counted() as launches:
            draw(logits, (samplings * rows)[:rows], [0] * rows, TRITON)
        assert len(launches) == expected


def test_the_trial_compiles_all_that_sampling_needs():
    with specializations() as kernels:
        sampling_trial(5001, torch.bfloat16, torch.device("meta"))(TRITON)
        warmed = set(kernels)
        for rows in (1, 3, 16):
            logits = torch.empty(rows, 5001, dtype=torch.bfloat16, device="meta")
            for sampling in (SamplingParams(), SamplingParams(1.0), SamplingParams(1.0, top_k=5)):
                draw(logits, [sampling] * rows, [0] * rows, TRITON)
    assert warmed and kernels == warmed


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "vocab", "dtype"),
    [
        (80, 262144, torch.float32),
        (86, 49159, torch.float16),
        (89, 151936, torch.bfloat16),
        (90, 128256, torch.bfloat16),
        (100, 262144, torch.bfloat16),
        (120, 201088, torch.float32),
    ],
    ids=str,
)
def test_the_kernels_compile_within_shared_memory_and_without_spills(capability, vocab, dtype, tmp_path):
    # Late, since the interpreted tests import this module in processes of their own.
    from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources

    with compiled_for(capability) as kernels:
        sampling_trial(vocab, dtype, torch.device("meta"))(TRITON)
    assert len(kernels) == 7
    for kernel in kernels.values():
        used = resources(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
