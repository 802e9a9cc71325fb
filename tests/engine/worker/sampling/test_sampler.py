"""The sampler's distribution, and its independence from everything but seed and position."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.worker.sampling.sampler import draw, sample
from hotseat_kernels.reference.sampling import exponentials
from tests.kernels.test_sampling import hard_rows


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def draws(row, sampling, count):
    return sample(row.expand(count, -1), [sampling] * count, list(range(count)))


def distribution(row, sampling):
    ranked = sorted(range(len(row)), key=lambda token: -row[token])[: sampling.top_k or None]
    odds, kept = (row[ranked].double() / sampling.temperature).softmax(0), torch.zeros(len(row)).double()
    for token, share in zip(ranked, odds, strict=True):
        kept[token] = share
        if kept.sum() >= sampling.top_p:
            break
    return kept / kept.sum()


@pytest.mark.parametrize(
    ("vocab", "sampling"),
    [
        (11, SamplingParams(1.0)),
        (600, SamplingParams(0.6)),
        (600, SamplingParams(1.5, top_k=7)),
        (600, SamplingParams(0.5, top_p=0.7)),
        (600, SamplingParams(1.0, top_p=0.6, top_k=20)),
        (600, SamplingParams(4.0, top_p=0.8)),
        (600, SamplingParams(4.0, top_k=300)),
        (600, SamplingParams(4.0, top_p=0.3, top_k=400)),
    ],
)
def test_draws_follow_the_distribution(vocab, sampling):
    row, count = normal(vocab), 8000
    expected = distribution(row, sampling) * count
    seen = torch.tensor(draws(row, sampling, count)).bincount(minlength=vocab)
    assert seen[expected == 0].sum() == 0
    common = expected >= 10
    assert seen[common].min() > 0
    chi_square, cells = ((seen - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_square < cells + 4 * math.sqrt(2 * cells)


def test_seeds_are_as_independent_as_positions():
    picks = sample(torch.zeros(4000, 4), [SamplingParams(1.0, seed=seed) for seed in range(4000)], [9] * 4000)
    pairs = torch.tensor(picks).view(-1, 2) @ torch.tensor([4, 1])
    assert ((pairs.bincount() - 125) ** 2 / 125).sum() < 40


def test_a_pick_does_not_depend_on_the_rest_of_the_batch():
    chance, logits = random.Random(0), normal(48, 50_000).bfloat16() * 3
    samplings = [
        SamplingParams(
            chance.choice([0, 0.5, 2]),
            chance.choice([1, 0.9, 0.2]),
            chance.choice([0, 0, 5, 900]),
            chance.getrandbits(63),
        )
        for _ in logits
    ]
    alone = [sample(logits[i : i + 1], [samplings[i]], [i])[0] for i in range(48)]
    assert sample(logits, samplings, list(range(48))) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_ranks_a_small_part_of_a_row_and_picks_as_if_it_had_ranked_all(dtype):
    logits, samplings, positions = hard_rows(80, 3001, dtype)
    with mock.patch("hotseat_kernels.reference.sampling._SHORT_ROW", math.inf):
        expected = sample(logits, samplings, positions)
    assert sample(logits, samplings, positions) == expected
    with mock.patch("numpy.argsort", wraps=np.argsort) as ranked:
        sample(normal(1, 50_000).to(dtype), [SamplingParams(1.0, top_p=0.9, top_k=30_000)], [0])
    assert 0 < sum(len(call.args[0]) for call in ranked.call_args_list) < 5000


def test_a_seed_picks_what_it_did_in_the_first_release():
    cuts = [{}, {"top_p": 0.9}, {"top_k": 40}, {"top_k": 900, "top_p": 0.5}, {"min_p": 0.2}]
    samplings = [SamplingParams(0.8, seed=seed, **cut) for seed, cut in enumerate(cuts)]
    assert sample(normal(5, 5000).bfloat16(), samplings, [7] * 5) == [427, 351, 1878, 2362, 4341]


def test_rounding_in_the_logits_does_not_change_picks():
    logits = normal(2, 20_000)
    assert draws(logits[0], SamplingParams(1.0), 500) == draws(
        logits[0] + 1e-4 * logits[1], SamplingParams(1.0), 500
    )


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(0.0),
        SamplingParams(1e-30),
        SamplingParams(5e-324),
        SamplingParams(1e300, top_k=1),
        SamplingParams(1.0, top_p=1e-300),
    ],
)
def test_extremes_that_leave_one_token_are_greedy_even_in_a_tie(sampling):
    row = normal(1000)
    row[[400, 700]] = 9.0
    assert set(draws(row, sampling, 50)) == {400}


@pytest.mark.parametrize(
    "sampling",
    [SamplingParams(math.inf), SamplingParams(1e300, top_k=2**70, seed=2**63 - 1), SamplingParams(2e-6)],
)
def test_extremes_never_pick_an_impossible_token(sampling):
    row = torch.tensor([-math.inf, 6e4, -math.inf, 6e4, -math.inf])
    assert set(draws(row, sampling, 100)) == {1, 3}


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(1.0), SamplingParams(1.0, top_p=0.5, top_k=300)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_with_nan_or_overflow_gets_no_token_and_harms_no_other(sampling, dtype):
    logits = normal(4, 500).to(dtype)
    sound = sample(logits, [sampling] * 4, [0] * 4)
    logits[1, 77], logits[2, 5] = math.nan, math.inf
    picks = draw(logits, [sampling] * 4, [0] * 4)
    assert picks.read() == [sound[0], None, None, sound[3]]
    assert set(picks.on_device([1, 2]).tolist()) <= set(range(500))


def test_the_noise_is_splitmix64():
    first_outputs_for_seed_0 = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    expected = [-math.log(output / 2**64) for output in first_outputs_for_seed_0]
    assert exponentials(torch.tensor([0]), 3)[0].tolist() == pytest.approx(expected, rel=1e-12)
