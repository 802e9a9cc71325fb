"""The kernels that are compiled for the CPU, against their references and against exact products."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from hotseat_engine.memory.host import HostBacking
from hotseat_kernels.checks.trials import TOLERANCE, HeadShapes, Trials, distance
from hotseat_kernels.cpu.attention import packed, paged
from hotseat_kernels.cpu.host import HAS_BFLOAT16
from hotseat_kernels.cpu.kernels import BY_DTYPE, COMPILED, FLOATS
from hotseat_kernels.cpu.products.linear import candidates
from hotseat_kernels.interface.attention import PackedHeads, Packing
from hotseat_kernels.reference.kernels import REFERENCE
from tests.kernels.cases import SHAPES, STEPS

CPU = torch.device("cpu")
# These never choose torch's attention.
OURS = replace(COMPILED, attention=paged.by_runs, packed_attention=packed.ByRuns)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def before_a_fault(x):
    """A copy, behind whose last byte nothing is mapped."""
    end = (x.nbytes // 2**21 + 1) * 2**21
    backing = HostBacking(2 * end, end)
    backing.map(0)
    return backing.memory[end - x.nbytes : end].view(x.dtype).view(x.shape).copy_(x)


@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_match_their_references(shape):
    for index, trial in enumerate(SHAPES[shape](Trials(torch.bfloat16, CPU), torch.bfloat16, CPU)):
        assert distance(trial(OURS), trial(REFERENCE)) < TOLERANCE[torch.bfloat16] / 3, index


def assert_each_attention_matches(shapes, sequences):
    trial = Trials(torch.float32, CPU).attention(shapes, sequences)
    expected = trial(REFERENCE)
    for attention in (paged.by_tokens, paged.by_runs):
        assert distance(trial(replace(COMPILED, attention=attention)), expected) < 1e-5, attention


@pytest.mark.parametrize("step", STEPS)
def test_attention_matches_its_reference(step):
    assert_each_attention_matches(HeadShapes(2, 1, 16, 16, 32), STEPS[step])


def test_attention_is_right_where_a_run_ends_within_a_group_and_a_window_within_a_block():
    shapes = HeadShapes(6, 2, 20, 6, 12, window=100, cap=3.0, sinks=True, fp8=True, scaled=True, spans=True)
    assert_each_attention_matches(shapes, [(1, 300), (43, 43), (2, 7), (150, 400)])


@pytest.mark.parametrize(
    ("counts", "width", "rows"),
    [
        (range(15), 48, 37),
        (range(15), 96, 37),
        ([1, 25, 48, 49, 400], 576, 211),
        # Too wide for a whole batch on the stack, and for one panel.
        ([33, 101], 16400, 33),
        ([33], 16416, 33),
        # For torch alone: no whole vectors, no whole block, and weights that it widens in parts.
        ([2, 9], 36, 24),
        ([2], 16, 1),
        ([9], 524, 2017),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "biased"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)], ids=str
)
def test_a_product_is_the_exact_one_rounded_and_reads_nothing_beyond_its_tensors(
    counts, width, rows, dtype, biased
):
    weight = before_a_fault(normal(rows, width).to(dtype))
    bias = before_a_fault(normal(rows).to(dtype)) if biased else None
    products = candidates(dtype, weight)
    del products["torch"]
    assert width % 8 or rows == 1 or {"dots", "outer"} <= set(products)
    assert ("pairs" in products) == (HAS_BFLOAT16 and dtype == torch.bfloat16 and not width % 32)
    for count in counts:
        x = before_a_fault(normal(count, width).to(dtype))
        exact = x.double() @ weight.double().T + (bias if biased else 0)
        for product in products.values():
            error = 2**-7 if dtype == torch.bfloat16 else 1e-5
            torch.testing.assert_close(product(x, weight, bias), exact.to(dtype), atol=1e-3, rtol=error)


@pytest.mark.parametrize(
    ("head_dim", "causal", "window", "reach"),
    [(32, False, 0, 20), (80, False, 65, 0), (8, True, 100, 0), (10, False, 0, 0)],
)
def test_packed_attention_is_right_around_the_end_of_each_panel_block_and_run(
    head_dim, causal, window, reach
):
    lengths = (1, 5, 6, 7, 15, 16, 17, 95, 96, 97, 128, 129, 300)
    trial = Trials(torch.float32, CPU).packed_attention(
        PackedHeads(2, 1, head_dim, 1.0), causal, window, reach=reach, lengths=lengths
    )
    assert distance(trial(FLOATS), trial(REFERENCE)) < 1e-5


def test_the_kernels_for_float16_match_their_references():
    trials, kernels = Trials(torch.float16, CPU), BY_DTYPE["float16"]
    x, weight, bias = normal(13, 256).half(), normal(256, 256).half(), normal(256).half()
    for product in candidates(torch.float16, weight).values():
        assert distance([product(x, weight, bias)], [REFERENCE.linear(x, weight, bias)]) < 1e-3
    for trial in (
        trials.add_layer_norm(100, torch.float16, True),
        trials.activate(72, "exact_gelu"),
        trials.packed_attention(PackedHeads(2, 2, 16, 1.0), pairs=8),
    ):
        assert distance(trial(kernels), trial(REFERENCE)) < TOLERANCE[torch.float16]


def test_a_packed_sequence_gets_the_same_numbers_beside_nan_and_nothing_is_read_beyond_the_last():
    heads, own = PackedHeads(2, 2, 32, 0.2), normal(19, 192).float()
    qkv = before_a_fault(torch.cat((own, torch.full((5, 192), math.nan), own)))
    together = FLOATS.packed_attention(Packing(torch.tensor([0, 19, 24, 43]), 19))(qkv, heads)
    alone = FLOATS.packed_attention(Packing(torch.tensor([0, 19]), 19))(own, heads)
    assert torch.equal(together[:19], alone) and torch.equal(together[24:], alone)
    assert together[19:24].isnan().all()


def test_results_are_rounded_as_torch_rounds_them():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(-1, 8)
    total, _ = COMPILED.add_norm(x, x.roll(3), 0.5, normal(8), 1e-2)
    expected = (x.double() + x.roll(3).double() * 0.5).float().bfloat16()
    torch.testing.assert_close(total, expected, atol=1e-38, rtol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu", "exact_gelu", "relu"])
def test_an_activation_is_right_far_from_zero_and_passes_nan_on(activation):
    gates = torch.cat((torch.linspace(-100, 100, 1001), torch.tensor([-1e9, 1e9, math.nan]))).view(-1, 4)
    gate_up = torch.cat((gates, torch.ones_like(gates)), dim=1)
    torch.testing.assert_close(
        *(each.gate(gate_up, activation) for each in (COMPILED, REFERENCE)), equal_nan=True
    )


def test_callers_on_several_threads_each_get_their_own_product():
    weight, inputs = normal(2100, 64), [normal(count, 64) for count in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        products = list(pool.map(lambda x: COMPILED.linear(x, weight), inputs * 50))
    assert distance(products, [REFERENCE.linear(x, weight) for x in inputs] * 50) < 1e-2


def test_helpers_fall_asleep_when_there_is_no_work():
    COMPILED.linear(normal(8, 64), normal(2100, 64))
    helpers = [psutil.Process(each.native_id) for each in threading.enumerate() if each.name == "kernels"]
    assert len(helpers) >= 2
    # The test's time limit ends this if they spin.
    while any(helper.status() != psutil.STATUS_SLEEPING for helper in helpers):
        time.sleep(0.01)


def test_a_tensor_with_gaps_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        COMPILED.gate(normal(4, 32)[:, :16], "silu")


def test_an_operation_without_a_compiled_kernel_runs_as_its_reference():
    assert COMPILED.delta_rule is REFERENCE.delta_rule
