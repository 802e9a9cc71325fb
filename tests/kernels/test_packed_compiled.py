"""The kernels of encoders, vision towers and images' spans compile for real GPUs."""

import re

import pytest
import torch

from hotseat_kernels.checks.trials import HeadShapes, Trials
from hotseat_kernels.interface.attention import PackedHeads
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources
from tests.standins.launches import compiled_for, specializations

CPU = torch.device("cpu")


def packed(heads, kv_heads, head_dim, **more):
    return lambda trials: trials.packed_attention(PackedHeads(heads, kv_heads, head_dim, 1.0), **more)


def spans(*heads, **more):
    return lambda trials: trials.attention(HeadShapes(*heads, 16, 32, spans=True, **more), [(3, 3)])


LAYERS = {
    "minilm": (torch.float16, packed(12, 12, 32)),
    "minilm-float32": (torch.float32, packed(12, 12, 32)),
    "mpnet": (torch.float16, packed(12, 12, 64, reach=128)),
    "bge-float32": (torch.float32, packed(16, 16, 64)),
    "modernbert": (torch.bfloat16, packed(12, 12, 64, window=65, pairs=32)),
    "siglip": (torch.bfloat16, packed(16, 16, 72)),
    "qwen3-embedding": (torch.bfloat16, packed(16, 8, 128, causal=True, pairs=64, norms=torch.bfloat16)),
    "gemma-3-spans": (torch.bfloat16, spans(8, 4, 256)),
    "gemma-4-spans": (torch.bfloat16, spans(32, 16, 256, window=1024)),
    "layer-norm": (torch.float16, lambda trials: trials.add_layer_norm(1152, torch.float16, True)),
    "exact-gelu": (torch.float16, lambda trials: trials.activate(4304, "exact_gelu")),
}
# Each is compiled for the targets on which it comes nearest to a limit, and each target gets some.
_QUICK = [("minilm", 90), ("layer-norm", 100), ("exact-gelu", 86)]
_LONG = [
    ("minilm-float32", 89),
    ("bge-float32", 120),
    ("mpnet", 80),
    ("mpnet", 120),
    ("modernbert", 86),
    ("siglip", 90),
    ("siglip", 100),
    ("qwen3-embedding", 120),
    ("gemma-3-spans", 100),
    ("gemma-4-spans", 90),
]
TARGETS = _QUICK + [pytest.param(*target, marks=pytest.mark.long) for target in _LONG]


@pytest.mark.parametrize(("name", "capability"), TARGETS)
def test_a_kernel_compiles_within_shared_memory_and_without_spills(name, capability, tmp_path):
    dtype, make = LAYERS[name]
    with compiled_for(capability) as kernels:
        make(Trials(dtype, CPU))(TRITON)
    assert kernels
    for kernel in kernels.values():
        used, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        assert not re.search(r"mma\S*tf32", ptx)
        if kernel.name == "_packed":
            assert "ld.global.b16" not in ptx
            assert ("wgmma.mma_async" in ptx) == (capability == 90 and dtype != torch.float32)


def test_no_packing_needs_a_kernel_that_the_trial_has_not_compiled():
    trials, heads = Trials(torch.float16, CPU), PackedHeads(3, 3, 72, 1.0)
    with specializations() as kernels:
        trials.packed_attention(heads)(TRITON)
        warmed = set(kernels)
        # Triton treats 1 and multiples of 16 specially, in numbers and in addresses.
        for lengths in ([1], [16], [1] * 16, [33, 2]):
            trials.packed_attention(heads, lengths=lengths)(TRITON)
    assert warmed and kernels == warmed
