"""Attention with sinks, with drafts, and over KV in fp8, compiles for real GPUs."""

import re
from dataclasses import replace

import pytest
import torch

from hotseat_kernels.checks.trials import HeadShapes, Trials
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources
from tests.standins.launches import compiled_for

GPT_OSS = HeadShapes(64, 8, 64, 16, 32, pairs=32, window=128, sinks=True)
LLAMA = HeadShapes(32, 8, 128, 16, 32, pairs=64, fp8=True, scaled=True)
QWEN3_NEXT = HeadShapes(16, 2, 256, 16, 32, pairs=32, norms=torch.float32, fp8=True)
GEMMA_FULL = HeadShapes(32, 4, 512, 16, 32, pairs=256, fp8=True, scaled=True)
# Each shape is compiled for the targets on which it comes nearest to a limit.
TARGETS = [
    pytest.param(replace(GPT_OSS, fp8=True), 80, id="gpt-oss-80"),
    pytest.param(GPT_OSS, 90, id="gpt-oss-90", marks=pytest.mark.long),
    pytest.param(LLAMA, 80, id="llama-80", marks=pytest.mark.long),
    pytest.param(LLAMA, 120, id="llama-120", marks=pytest.mark.long),
    pytest.param(QWEN3_NEXT, 90, id="qwen3-next-90", marks=pytest.mark.long),
    pytest.param(QWEN3_NEXT, 100, id="qwen3-next-100", marks=pytest.mark.long),
    pytest.param(GEMMA_FULL, 89, id="gemma-89", marks=pytest.mark.long),
    pytest.param(replace(LLAMA, width=33), 120, id="llama-drafts-120", marks=pytest.mark.long),
    pytest.param(replace(QWEN3_NEXT, width=33), 100, id="qwen3-next-drafts-100", marks=pytest.mark.long),
]


@pytest.mark.parametrize(("shapes", "capability"), TARGETS)
def test_attention_compiles_within_shared_memory_and_without_spills(shapes, capability, tmp_path):
    trials = Trials(torch.bfloat16, torch.device("cpu"))
    with compiled_for(capability) as kernels:
        trials.rope_write(shapes)(TRITON)
        trials.attention(shapes, [(1, 5), (40, 40)])(TRITON)
    names = {kernel.name for kernel in kernels.values()}
    assert names == {"_rope_write", "_prefill", "_plan", "_decode", "_merge"}
    for kernel in kernels.values():
        used, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        if shapes.fp8 and kernel.name in ("_prefill", "_decode"):
            assert ("cvt.rn.f16x2.e4m3x2" in ptx) == (capability >= 89)
            assert not re.search(r"ld\.global\.[bu]8", ptx)
