"""Every kernel compiles for real GPUs, with the arguments that the engine launches it with."""

import re
import subprocess

import pytest
import torch
import triton

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_engine.worker.execution.kernel_checks import trials_of
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.tiny import GREEDY
from tests.engine.worker.shapes import SPECS, each_kind_of_layer, meta_model
from tests.standins.launches import compiled_for, specializations

# The most shared memory that a thread block may ask for, in KiB.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# sm_86 and sm_89 take sm_80's instructions in sm_120's shared memory, so each gets one of the hardest models.
ONLY = {86: "gemma-4-31b", 89: "qwen3-next"}
# Compiling is slow, so the quick tests take every model for Hopper, and one model for three other kinds.
QUICK = {("granite-8b", 80), ("granite-8b", 100), ("capped-heads-of-80", 120)}
TARGETS = [
    pytest.param(name, each, marks=[] if each == 90 or (name, each) in QUICK else pytest.mark.long)
    for name in SPECS
    for each in SHARED_MEMORY
    if ONLY.get(each, name) == name
]


def warm_up(model):
    for _, trial in trials_of(model.decoder, torch.device("cpu"), 8192):
        trial(TRITON)


def resources(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


@pytest.mark.parametrize(("name", "capability"), TARGETS)
def test_kernels_compile_within_shared_memory_and_without_spills(name, capability, tmp_path):
    with compiled_for(capability) as kernels:
        warm_up(meta_model(SPECS[name]))
    dense = {"_add_norm", "_decode", "_gate", "_merge", "_plan", "_prefill", "_rope_write"}
    recurrent = {"_convolve", "_prepare_chunks", "_scan_chunks", "_scan_tokens", "_gated_norm"}
    sparse = recurrent | {"_route", "_order", "_grouped", "_combine"} if name == "qwen3-next" else set()
    assert {kernel.name for kernel in kernels.values()} == dense | sparse
    assert len(kernels) == {"qwen3-next": 23, "gemma-4-31b": 14}.get(name, len(dense))
    for kernel in kernels.values():
        used = resources(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        assert not re.search(r"mma\S*tf32", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize("name", [*SPECS, "Qwen3-VL-235B-A22B", "gemma-4-26B-A4B", "gemma-4-E2B"])
def test_a_warmed_model_compiles_nothing_while_it_serves(name):
    model = meta_model(SPECS.get(name) or each_kind_of_layer(name))
    model.kernels = TRITON
    with specializations() as kernels:
        warm_up(model)
        warmed = set(kernels)
        step = PaddedStep(model.decoder, TRITON, 512, 8208)
        state = [1] * model.decoder.plan.state_blocks
        for shape in step.shapes:
            step.compute(step.load_padding(shape))
        # Triton treats 1 and multiples of 16 specially, in numbers and in addresses.
        for decodes in (0, 1, 3, 16):
            for prefills in ([], [2], [16, 33], [2048]):
                if counts := [1] * decodes + prefills:
                    model.logits(
                        [
                            ScheduledChunk([1] * count, 8192, [1] * 640, GREEDY, state=state)
                            for count in counts
                        ]
                    )
    assert warmed and kernels == warmed


@pytest.mark.parametrize("model", ["granite-8b", "qwen3-next"])
def test_prefill_uses_hoppers_matrix_instructions_and_attention_loads_16_bytes_at_once(model):
    with compiled_for(90) as kernels:
        warm_up(meta_model(SPECS[model]))
    ptx = {kernel.name: kernel.asm["ptx"] for kernel in kernels.values()}
    assert "wgmma.mma_async" in ptx["_prefill"]
    for name in ("_prefill", "_decode"):
        assert re.search(r"cp\.async\.cg.*0x10|ld\.global\.v4\.b32", ptx[name])
        assert "ld.global.b16" not in ptx[name]
