"""Products with quantized matrices: the reference against the formula, and the fast kernels against it."""

from dataclasses import replace

import pytest
import torch

from hotseat_kernels.checks.experts import EXPERT_STEPS
from hotseat_kernels.checks.matrices import SCHEMES, Scheme
from hotseat_kernels.checks.trials import TOLERANCE, Trials, distance
from hotseat_kernels.interface.feed_forward import Choices
from hotseat_kernels.interface.linear import Quantized
from hotseat_kernels.reference.kernels import REFERENCE
from tests.standins.cuda_process import in_cuda_process

CPU = torch.device("cpu")
# The interpreter is slow, so it takes each size of tile with few tokens.
FEW_STEPS = [(2, 1), (9, 1), (3, 9), (3, 65)]
FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
EVERY = SCHEMES | {
    "int8 with zeros, in groups of 96": Scheme("int8", 96, torch.float16, zeros=True),
    "int4 by row": Scheme("int4", 0, torch.float32, zeros=True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def written_out(weight):
    """The float64 matrix that a `Quantized` stands for, with its columns in the order of the inputs."""
    columns, codes = torch.arange(weight.shape[1]), weight.codes
    if weight.per_byte == 2:
        codes = codes.long()[:, columns // 2] // 16 ** (columns % 2) % 16
    if weight.encoding == "fp4":
        codes = torch.tensor(FP4)[codes]
    elif weight.per_byte == 1:
        codes = codes.view(torch.float8_e4m3fn if weight.encoding == "fp8" else torch.int8)
    groups = columns // weight.group if weight.column_groups is None else weight.column_groups
    zeros = 8 * (weight.encoding == "int4") if weight.zeros is None else weight.zeros[:, groups]
    scales = weight.scales.double()
    scales = 2 ** (scales - 127) if weight.scales.dtype == torch.uint8 else scales
    matrix = (codes.double() - zeros) * scales[:, groups]
    if weight.row_scales is not None:
        matrix *= weight.row_scales[:, None]
    return matrix if weight.order is None else matrix[:, weight.order.argsort()]


def assert_every_code_is_exact(kernels, dtype, device="cpu", tokens=64):
    # The rows fill the widest panel of any CPU.
    codes = torch.arange(256, dtype=torch.uint8).repeat(4).view(32, 32)
    for encoding in ("fp8", "int8", "int4", "fp4"):
        finite = codes.where(codes & 127 != 127, 0) if encoding == "fp8" else codes
        weight = Quantized(encoding, finite, torch.ones(32, 1), 64)
        identity, moved = (
            torch.eye(weight.shape[1], dtype=dtype, device=device),
            weight.map(lambda each: each.to(device)),
        )
        product = torch.cat([kernels.quantized_linear(x, moved) for x in identity.split(tokens)])
        assert torch.equal(product.T.cpu().double(), written_out(weight)), encoding


def assert_matches(kernels, trial, dtype):
    assert distance(trial(kernels), trial(REFERENCE)) < TOLERANCE[dtype] / 2


def product(name, shape, dtype, *counts, device=CPU):
    torch.manual_seed(0)
    bias = torch.randn(shape[0], dtype=dtype, device=device)
    return Trials(dtype, device).quantized_linear(EVERY[name].random(shape, device), bias, *counts)


def experts(name, dtype, device=CPU):
    torch.manual_seed(0)
    gate_up, down = (EVERY[name].random(shape, device) for shape in ((2, 64, 48), (2, 48, 32)))
    biases = tuple(torch.randn(2, size, dtype=dtype, device=device) for size in (64, 48))
    steps = FEW_STEPS if device == CPU else EXPERT_STEPS
    return Trials(dtype, device).experts(gate_up, down, 2, (1.702, 7.0), biases, steps)


@pytest.mark.parametrize("name", EVERY)
def test_the_reference_multiplies_by_the_matrix_that_the_codes_stand_for(name, monkeypatch):
    monkeypatch.setattr("hotseat_kernels.reference.quantized._UNPACK_AT_ONCE", 2000)
    weight, x, bias = EVERY[name].random((21, 272), CPU), torch.randn(3, 272), torch.randn(21)
    exact = x.double() @ written_out(weight).T + bias
    assert distance([REFERENCE.quantized_linear(x, weight, bias)], [exact]) < 1e-6


def test_the_reference_unpacks_every_code_exactly():
    assert_every_code_is_exact(REFERENCE, torch.float32)


def test_the_references_experts_add_biases_and_clamp_as_gpt_oss_does():
    gate_up, down = SCHEMES["MXFP4"].random((3, 16, 64), CPU), torch.randn(3, 64, 8)
    x, biases, shares = 8 * torch.randn(4, 64), (torch.randn(3, 16), torch.randn(3, 64)), torch.rand(4, 2)
    chosen, exact = torch.tensor([[0, 1], [2, 3], [-1, 1], [2, 0]]), torch.zeros(4, 64)
    for token, place in ((chosen >= 0) & (chosen < 3)).nonzero().tolist():
        expert = chosen[token, place]
        gate, up = (written_out(gate_up[expert]).float() @ x[token] + biases[0][expert]).chunk(2)
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        inner = (up + 1) * gate * (1.702 * gate).sigmoid()
        exact[token] += shares[token, place] * (down[expert] @ inner + biases[1][expert])
    result = REFERENCE.experts(x, gate_up, down, Choices(chosen.int(), shares, 3), (1.702, 7.0), biases)
    assert distance([result], [exact]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (
            torch.float16,
            ["fp8", "int8 with zeros, in groups of 96", "GPTQ desc_act", "GPTQ desc_act, cut", "NVFP4"],
        ),
        pytest.param(torch.float16, ["fp8 blocks", "int8", "int4 by row", "MXFP4"], marks=pytest.mark.long),
        pytest.param(torch.float32, list(EVERY), marks=pytest.mark.long),
    ],
)
@in_cuda_process
def test_tritons_product_matches_the_reference_in_the_interpreter_with_a_short_last_group(dtype, names):
    from hotseat_kernels.triton.kernels import TRITON

    for name in names:
        assert_matches(TRITON, product(name, (20, 272), dtype, [3]), dtype)


@in_cuda_process
def test_tritons_product_matches_the_reference_in_the_interpreter_when_split_and_with_each_tile():
    from hotseat_kernels.triton.kernels import TRITON

    assert_matches(TRITON, product("AWQ", (70, 1280), torch.float16, [3, 2]), torch.float16)
    assert_matches(TRITON, product("int4", (20, 128), torch.float16, [21, 50, 130]), torch.float16)
    assert_matches(TRITON, product("fp8", (20, 1024), torch.float16, [70]), torch.float16)


@pytest.mark.parametrize(
    "name",
    [
        "MXFP4",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("fp8", "NVFP4", "GPTQ desc_act, cut")),
    ],
)
@in_cuda_process
def test_tritons_experts_match_the_reference_in_the_interpreter(name):
    from hotseat_kernels.triton.kernels import TRITON

    assert_matches(TRITON, experts(name, torch.float16), torch.float16)


@in_cuda_process
def test_tritons_product_keeps_the_digits_of_scales_that_are_too_small_for_float16():
    from hotseat_kernels.triton.kernels import TRITON

    weight = SCHEMES["fp8 blocks"].random((16, 256), CPU)
    weight = replace(weight, scales=weight.scales / 500)
    assert_matches(TRITON, Trials(torch.float16, CPU).quantized_linear(weight, None, [3]), torch.float16)


@in_cuda_process
def test_tritons_kernel_unpacks_every_code_exactly_in_the_interpreter():
    from hotseat_kernels.triton.kernels import TRITON

    assert_every_code_is_exact(TRITON, torch.float16)


@in_cuda_process
def test_tritons_experts_take_a_plain_matrix_with_a_bias_beside_a_reordered_quantized_one():
    from hotseat_kernels.triton.kernels import TRITON

    gate_up, biases = (
        torch.randn(2, 64, 24).half() / 5,
        (torch.randn(2, 64).half(), torch.randn(2, 24).half()),
    )
    down = replace(SCHEMES["MXFP4"], order=True).random((2, 24, 32), CPU)
    trial = Trials(torch.float16, CPU).experts(gate_up, down, 2, "silu", biases, FEW_STEPS[:2])
    assert_matches(TRITON, trial, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", EVERY)
def test_tritons_kernels_match_the_reference_on_a_gpu(name, dtype):
    from hotseat_kernels.triton.kernels import TRITON

    gpu = torch.device("cuda")
    assert_matches(TRITON, product(name, (200, 1040), dtype, device=gpu), dtype)
    assert_matches(TRITON, experts(name, dtype, gpu), dtype)


@pytest.mark.gpu
def test_a_split_product_matches_the_reference_and_repeats_bit_for_bit_on_a_gpu():
    from hotseat_kernels.triton.kernels import TRITON

    trial = product("AWQ", (2048, 8192), torch.bfloat16, device=torch.device("cuda"))
    assert_matches(TRITON, trial, torch.bfloat16)
    first = trial(TRITON)
    assert all(all(map(torch.equal, trial(TRITON), first)) for _ in range(500))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_tritons_kernel_unpacks_every_code_exactly_on_a_gpu(dtype):
    from hotseat_kernels.triton.kernels import TRITON

    assert_every_code_is_exact(TRITON, dtype, "cuda")
