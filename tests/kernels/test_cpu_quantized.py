"""The CPU's product with quantized matrices, against exact products."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from hotseat_kernels.cpu.products import quantized, unpack
from hotseat_kernels.cpu.products.linear import quantized_candidates
from tests.kernels.test_cpu import before_a_fault
from tests.kernels.test_quantized import (
    CPU,
    EVERY,
    assert_every_code_is_exact,
    assert_matches,
    experts,
    written_out,
)
from tests.processes import ROOT

QUICK = {
    ("fp8 blocks", torch.bfloat16),
    ("GPTQ desc_act", torch.bfloat16),
    ("int4", torch.bfloat16),
    ("NVFP4", torch.float32),
}
# A result is off by little more than its own rounding.
ERRORS = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 4e-3}
OURS = (quantized.dots_linear, quantized.outer_linear)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def assert_exact(name, shape, dtype, counts, products=OURS):
    weight, bias = EVERY[name].random(shape, CPU).map(before_a_fault), torch.randn(shape[0]).to(dtype)
    assert (set(OURS) <= set(quantized_candidates(dtype, weight).values())) == (products is OURS)
    for count in counts:
        x = before_a_fault(torch.randn(count, shape[1]).to(dtype))
        exact = x.double() @ written_out(weight).T + bias
        for product in products:
            assert distance([product(x, weight, before_a_fault(bias))], [exact]) < ERRORS[dtype], count


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) in QUICK else pytest.mark.long)
        for name, scheme in EVERY.items()
        for dtype in (ERRORS if name in ("fp8", "AWQ") else (torch.bfloat16, torch.float32))
        if not scheme.column_groups
    ],
    ids=str,
)
def test_a_product_is_the_exact_one_rounded_and_reads_nothing_beyond_its_tensors(name, dtype):
    assert_exact(name, (211, 320), dtype, [*range(1, 14), 64, 67, 140])
    # These rows take two panels, and the longest steps.
    assert_exact(name, (33, 896), dtype, [5])


@pytest.mark.long
@pytest.mark.parametrize("width", [48, 96])
@pytest.mark.parametrize("name", ["fp8", "int4", "MXFP4"])
def test_a_row_that_fills_no_whole_vectors_takes_narrower_ones(name, width):
    assert_exact(name, (40, width), torch.bfloat16, [1, 7, 30])


@pytest.mark.parametrize(
    ("name", "shape"), [("fp8", (40, 24)), ("int4", (5, 64)), ("GPTQ desc_act, cut", (40, 256))]
)
def test_the_reference_serves_odd_widths_few_rows_and_uneven_groups(name, shape):
    assert_exact(name, shape, torch.float32, [2], [COMPILED.quantized_linear])


@pytest.mark.parametrize("fast_subnormals", [True, pytest.param(False, marks=pytest.mark.long)])
def test_every_code_is_unpacked_exactly_for_few_inputs_and_for_many(fast_subnormals, monkeypatch):
    monkeypatch.setattr(unpack, "FAST_SUBNORMALS", fast_subnormals)
    monkeypatch.setattr(quantized, "_plan", quantized._plan.__wrapped__)
    for product, tokens in zip(OURS, (4, 64), strict=True):
        assert_every_code_is_exact(replace(COMPILED, quantized_linear=product), torch.float32, tokens=tokens)


def test_int4_keeps_small_inputs_beside_an_outlier_and_passes_nan_on():
    weight, bias = EVERY["int4"].random((24, 320), CPU), torch.zeros(24).bfloat16()
    # The outlier's weights are zero, so that the result is made of the small inputs alone.
    weight.codes[:, 0] = 0x88
    x = torch.randn(4, 320).bfloat16()
    x[0, 0], x[1], x[2, 9], x[3, 9] = 100.0, 0.0, math.nan, math.inf
    result = quantized.dots_linear(x, weight, bias)
    assert distance([result[:2]], [x[:2].double() @ written_out(weight).T]) < ERRORS[torch.bfloat16]
    assert not result[2:].isfinite().any()


@pytest.mark.long
def test_experts_match_the_reference():
    assert_matches(COMPILED, experts("MXFP4", torch.bfloat16), torch.bfloat16)


@pytest.mark.long
def test_the_widest_rows_fit_the_helpers_stacks_where_the_stack_has_no_limit():
    """glibc then gives a thread 2Mi. These rows are as wide as the MLP of Llama 70B."""
    program = """
import torch
from tests.kernels.test_cpu_quantized import assert_exact
torch.set_num_threads(3)
assert_exact("int4", (240, 28672), torch.float32, [16] * 3)
"""
    command = ["sh", "-c", 'ulimit -s "$(ulimit -H -s)" && exec "$@"', "sh", sys.executable, "-c", program]
    subprocess.run(command, cwd=ROOT, check=True)
