"""Every Triton kernel against its reference, in Triton's interpreter, which gets bfloat16 wrong."""

from unittest import mock

import pytest
import torch

from hotseat_engine.memory.host import host_memory
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.interface.attention import Paging
from hotseat_kernels.reference.kernels import REFERENCE
from tests.kernels.cases import SHAPES, STEPS, assert_attention_matches, assert_match_references
from tests.standins.cuda_process import in_cuda_process

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@both_types
@pytest.mark.parametrize("shape", SHAPES)
@in_cuda_process
def test_kernels_match_their_references(shape, dtype):
    assert_match_references(shape, dtype, "cpu")


@pytest.mark.parametrize("step", STEPS)
@in_cuda_process
def test_attention_matches_its_reference(step):
    assert_attention_matches(STEPS[step], torch.float16, "cpu")


@in_cuda_process
def test_prefill_matches_its_reference_with_the_tiles_of_gpus_other_than_hopper():
    with mock.patch("hotseat_kernels.triton.tiles._is_hopper", lambda: False):
        assert_attention_matches([(65, 200), (2, 129)], torch.float16, "cpu")


@in_cuda_process
def test_kernels_reach_rows_beyond_32_bit_offsets():
    from hotseat_kernels.triton.kernels import TRITON

    # 9 GB of addresses, of which a few pages are touched.
    cache = host_memory(9 * 10**9).view(torch.float16).view(-1, 1, 16)
    block, stride = 4_300_000, 64
    assert block * stride * 16 > 2**32
    qkv = torch.randn(4, 4 * 16, generator=torch.Generator().manual_seed(0)).half()
    keys, values = cache, cache[16:]
    queries = TRITON.rope_write(qkv, None, None, keys, values, block * stride + torch.arange(4))
    assert torch.equal(keys[block * stride + 3, 0], qkv[3, 32:48])

    fields = map(torch.tensor, ([4, 3], [0, 1, 4], [0, 0], [block]))
    paging = Paging(*fields, decodes=1, longest_query=3, block_size=16, block_stride=stride)
    fused, plain = (
        kernels.attention(paging)(queries, keys, values, 0.25, 0.0) for kernels in (TRITON, REFERENCE)
    )
    assert distance([fused], [plain]) < 5e-3
