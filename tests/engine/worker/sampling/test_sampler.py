"""The sampler's distribution, and its independence from everything but seed and position."""

import math
import random
from unittest import mock

import pytest
import torch

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.worker.sampling.sampler import draw, exponentials, sample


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
        # These cut beyond the shortlist.
        (600, SamplingParams(4.0, top_p=0.8)),
        (600, SamplingParams(4.0, top_k=300)),
        (600, SamplingParams(4.0, top_k=256)),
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
    # As on a GPU, which has no shortlist.
    with mock.patch("hotseat_engine.worker.sampling.sampler._SHORTLIST", math.inf):
        assert sample(logits, samplings, list(range(48))) == alone


@pytest.mark.parametrize(
    "cut", [{}, {"top_p": 0.9}, {"top_k": 900}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}]
)
def test_a_draw_reads_nothing_back_from_a_device(cut):
    """On the meta device a read raises."""
    picks = draw(
        torch.empty(3, 5000, device="meta"), [SamplingParams(), *[SamplingParams(1.0, **cut)] * 2], [0, 1, 2]
    )
    assert picks.on_device([0, 2]).shape == (2,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpus_way_to_cut_gives_the_cpus_picks(dtype):
    logits = torch.randn(60, 3000, generator=torch.Generator().manual_seed(0)).to(dtype)
    cuts = [{"top_p": 0.9}, {"top_p": 0.05}, {"top_k": 700}, {"top_k": 20, "top_p": 0.5}, {}]
    samplings = [SamplingParams(1.0, seed=row, **cuts[row % len(cuts)]) for row in range(60)]
    expected = sample(logits, samplings, [0] * 60)
    with mock.patch.object(torch.Tensor, "is_cpu", new=False):
        assert sample(logits, samplings, [0] * 60) == expected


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
