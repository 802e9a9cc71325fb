"""Routing, the grouping of choices and the experts' products: interpreted, compiled, and on a GPU."""

import math

import pytest
import torch

from hotseat_kernels.checks.experts import EXPERT_STEPS
from hotseat_kernels.checks.trials import TOLERANCE, Trials, distance
from hotseat_kernels.interface.feed_forward import Routing
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.triton import tiles
from hotseat_kernels.triton.grouping import Groups
from hotseat_kernels.triton.kernels import TRITON
from tests.standins.cuda_process import in_cuda_process
from tests.standins.launches import specializations

CPU = torch.device("cpu")
# A trial makes its own numbers for a routing's tensors.
ANY = torch.empty(0)
ROUTINGS = {
    "Qwen3-Next, on the last of four ranks": (512, Routing(10, True, first=384)),
    "Qwen3, not normalized": (60, Routing(4, False)),
    "Gemma 4": (128, Routing(8, True, scales=ANY.half())),
    "every expert": (3, Routing(3, True)),
    "GLM": (160, Routing(8, True, scale=2.5, correction=ANY)),
    "groups": (30, Routing(6, False, 10, scale=2.5, correction=ANY, groups=5, top_groups=2)),
    "unequal groups that rule nothing out": (7, Routing(2, True, correction=ANY, groups=2, top_groups=2)),
}


def error(trial):
    return distance(trial(TRITON), trial(REFERENCE))


def plain_experts(count, hidden, inner, top_k, dtype, device, *steps):
    torch.manual_seed(0)
    gate_up, down = (
        torch.randn(count, rows, columns, dtype=dtype, device=device) * columns**-0.5
        for rows, columns in ((2 * inner, hidden), (hidden, inner))
    )
    return Trials(dtype, device).experts(gate_up, down, top_k, "gelu", None, *steps)


@in_cuda_process
def test_each_kind_of_routing_matches_its_reference():
    for name, routing in ROUTINGS.items():
        assert error(Trials(torch.float16, CPU).route(*routing)) < 1e-5, name


@in_cuda_process
def test_a_token_whose_logits_tie_or_are_not_finite_still_chooses_different_experts_that_exist():
    logits = torch.tensor([0.0, math.nan, -math.inf, math.inf]).unsqueeze(1).repeat(1, 15)
    for routing in (Routing(4, True), Routing(4, True, correction=torch.zeros(15), groups=5, top_groups=2)):
        assert TRITON.route(logits, routing).experts.tolist() == [[0, 1, 2, 3]] * 4


@in_cuda_process
def test_each_choice_of_a_held_expert_is_in_one_tile_of_that_expert_whatever_the_routing():
    # This fills fresh memory with the largest integer.
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    # The last two have only other ranks' experts, and more choices than a program reads at once.
    for tokens, lowest, highest, rows in (
        (17, 0, 1, 8),
        (9, 3, 4, 8),
        (20, -3, 7, 16),
        (17, 4, 9, 16),
        (1100, -1, 5, 128),
    ):
        chosen = torch.randint(lowest, highest, (tokens, 1), dtype=torch.int32)
        _, order, owners = Groups.of(chosen, 4, rows)
        used = owners != -1
        pairs = zip(owners[used].tolist(), order[used].tolist(), strict=True)
        found = [(choice, owner) for owner, tile in pairs for choice in tile]
        held = [(choice, expert) for choice, expert in enumerate(chosen[:, 0].tolist()) if 0 <= expert < 4]
        assert sorted(pair for pair in found if pair[0] != -1) == held
        assert used.sum() == sum(-(-int((chosen == expert).sum()) // rows) for expert in range(4))


@in_cuda_process
def test_the_products_read_no_unwritten_row_when_some_experts_are_another_ranks():
    # This fills fresh memory with NaN.
    torch.use_deterministic_algorithms(True)
    trial = plain_experts(2, 128, 8, 2, torch.float16, CPU, [(3, 1), (3, 17), (3, 65)])
    assert error(trial) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("choose", [tiles.experts, lambda *each: tiles.quantized_experts(*each, False)])
def test_a_trial_takes_each_tile_and_the_tiles_grow_with_an_experts_tokens(choose):
    with specializations():
        served = [choose(tokens, torch.bfloat16) for tokens in range(1, 1000)]
        tried = {choose(tokens, torch.bfloat16) for _, tokens in EXPERT_STEPS}
    assert tried == set(served)
    assert served == sorted(served)
    assert served[0].rows <= 16 and served[-1].rows == 128 <= served[-1].columns


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_routing_and_experts_match_their_references_on_a_gpu(dtype):
    gpu = torch.device("cuda")
    for name, routing in ROUTINGS.items():
        assert error(Trials(dtype, gpu).route(*routing)) < 1e-4, name
    trial = plain_experts(512, 1024, 352, 10, dtype, gpu, [*EXPERT_STEPS, (16, 1), (4096, 80)])
    assert error(trial) < TOLERANCE[dtype]
    assert all(map(torch.equal, trial(TRITON), trial(TRITON)))
