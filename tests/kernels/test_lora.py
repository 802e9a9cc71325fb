"""The LoRA kernels: the reference against the formula, and the fast ones against the reference."""

import random
from dataclasses import replace

import pytest
import torch

from hotseat_kernels.checks.lora import random_batch
from hotseat_kernels.checks.trials import TOLERANCE, Trials, distance
from hotseat_kernels.interface.linear import LORA_FIELDS, Site
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.reference.lora import token_tiles
from tests.standins.cuda_process import in_cuda_process

# A layer's inputs and outputs, its segments' widths, and whether its inputs are token ids.
LAYERS = [
    (272, 176, (144, 16, 16), False),
    # Nothing is a whole vector, and the last outputs are padding.
    (37, 50, (33, 1, 13), False),
    (300, 40, (40,), True),
]


def assert_match_reference(kernels, dtype, device="cpu"):
    for layer in LAYERS:
        trial = Trials(dtype, torch.device(device)).lora(*layer)
        assert distance(trial(kernels), trial(REFERENCE)) < TOLERANCE[dtype] / 2, layer


def test_the_reference_adds_each_tokens_own_update_to_each_segment():
    site, slots = Site(2, 12, 9, (5, 4)), [2, 0, 1] * 140
    batch = random_batch(site, slots, {1: 3, 2: 2}, torch.empty(0, dtype=torch.float32))
    x, out = torch.randn(len(slots), 12), torch.zeros(len(slots), 9)
    REFERENCE.lora(batch)(out, x, site)
    assert not out[1::3].any()
    for slot, rows in ((2, slice(0, None, 3)), (1, slice(2, None, 3))):
        weights, updates = batch.weights[slot - 1], []
        for _, width, rank, a, b in batch.tables[slot - 1, 2 * LORA_FIELDS : 4 * LORA_FIELDS].view(2, -1):
            down, up = weights[a:][: rank * 12].view(rank, 12), weights[b:][: rank * width].view(rank, width)
            updates.append(x[rows] @ (up.T @ down).T)
        assert distance([out[rows]], [torch.cat(updates, dim=1)]) < 1e-4


def test_tiles_hold_each_adapted_token_once_with_one_adapter_in_each():
    draw, site = random.Random(0), Site(0, 4, 4, (4,))
    for _ in range(50):
        slots = [draw.randint(0, 5) for _ in range(draw.randint(1, 40))]
        tiles = token_tiles(random_batch(site, slots, {5: 1}, torch.empty(0)), 4).tolist()
        held = [[token for token in tile if token >= 0] for tile in tiles]
        assert sorted(token for own in held for token in own) == [i for i, slot in enumerate(slots) if slot]
        assert all(own == tile[: len(own)] for own, tile in zip(held, tiles, strict=True))
        assert all(len({slots[token] for token in own}) <= 1 for own in held)


def test_the_cpus_kernel_matches_the_reference():
    from hotseat_kernels.cpu.kernels import COMPILED

    assert_match_reference(COMPILED, torch.bfloat16)


def test_a_layer_of_one_output_passes_its_trial_whatever_cancels_and_fails_it_without_the_update():
    from hotseat_kernels.cpu.kernels import COMPILED

    torch.manual_seed(0)
    trials = Trials(torch.bfloat16, torch.device("cpu"))
    idle = replace(REFERENCE, lora=lambda batch: lambda out, x, site: None)
    for _ in range(20):
        trial = trials.lora(256, 1, (1,), False)
        truth = trial(REFERENCE)
        assert distance(trial(COMPILED), truth) < TOLERANCE[torch.bfloat16] < distance(trial(idle), truth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@in_cuda_process
def test_tritons_kernels_match_the_reference_in_the_interpreter(dtype):
    from hotseat_kernels.triton.kernels import TRITON

    assert_match_reference(TRITON, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_tritons_kernels_match_the_reference_on_a_gpu(dtype):
    from hotseat_kernels.triton.kernels import TRITON

    assert_match_reference(TRITON, dtype, "cuda")
