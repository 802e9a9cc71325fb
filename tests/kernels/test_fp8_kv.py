"""Every back end stores and reads a KV cache in fp8 exactly as torch converts numbers."""

import pytest
import torch

from hotseat_kernels.interface.attention import Paging
from hotseat_kernels.reference.kernels import REFERENCE
from tests.standins.cuda_process import in_cuda_process

FP8 = torch.float8_e4m3fn


def assert_exact(kernels, dtype, device="cpu"):
    """Stores the float16 numbers at and beside every tie, and reads every number of fp8 back."""
    bits = torch.arange(-(2**15), 2**15, 64)[:, None] + torch.tensor([0, 1, 63])
    numbers = bits.short().view(torch.float16)
    x = numbers.where(~numbers.isnan(), 0).to(device, dtype).view(-1, 8, 128)
    keys, values = torch.zeros(2, *x.shape, device=device).to(FP8)
    rows = torch.arange(len(x), device=device)
    kernels.rope_write(torch.cat((x, x, x), dim=1).flatten(1), None, None, keys, values, rows)
    expected = x.float().clamp(-448, 448).to(FP8)
    assert torch.equal(keys.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(values.view(torch.uint8), expected.view(torch.uint8))

    every = expected.view(torch.uint8).unique()
    every = torch.cat((every, every[:2])).view(FP8).view(2, 1, 128)
    both = torch.arange(2, device=device)
    for row in both.split(1):
        paging = Paging(
            both[1:].clone(),
            both,
            both[:1],
            row.clone(),
            decodes=1,
            longest_query=1,
            block_size=1,
            block_stride=1,
        )
        read = kernels.attention(paging)(x.new_zeros(1, 1, 128), every, every, 1.0, 0.0)
        assert torch.equal(read, every.to(dtype)[row])


def test_numbers_round_to_the_nearest_and_saturate():
    assert_exact(REFERENCE, torch.float32)


def test_compiled_numbers_round_to_the_nearest_and_saturate():
    # The GPU kit collects this file, and has no llvmlite.
    from hotseat_kernels.cpu.kernels import COMPILED

    assert_exact(COMPILED, torch.float32)


@in_cuda_process
def test_interpreted_numbers_round_to_the_nearest_and_saturate():
    from hotseat_kernels.triton.kernels import TRITON

    assert_exact(TRITON, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_numbers_round_to_the_nearest_and_saturate_on_a_gpu(dtype):
    from hotseat_kernels.triton.kernels import TRITON

    assert_exact(TRITON, dtype, "cuda")
