"""A recurrent layer takes few launches. Granite 4 H Small's compile for real GPUs, and can be captured.

`test_compiled.py` compiles Qwen3-Next's.
"""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.gpu_step.steps import layer_launches, spec_of
from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.models.families.granite import granite4
from hotseat_engine.models.sharding import sharded
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_engine.worker.execution.kernel_checks import trials_of
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.hub_checkpoints.releases import RELEASES
from tests.engine.tiny import GREEDY
from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources, warm_up
from tests.engine.worker.execution.test_graphs import captured
from tests.engine.worker.shapes import meta_model
from tests.standins.launches import compiled_for, specializations


def model_on(ranks):
    """A Mamba-2 layer and an attention layer, on the last rank."""
    spec = granite4(config_of(RELEASES["granite-4.0-h-small"].config), "bfloat16")
    spec = replace(spec, layers=spec.layers[4:6], draft_tokens=2)
    return meta_model(sharded(spec, ranks).for_rank(ranks - 1))


@pytest.mark.parametrize(
    ("counts", "most"), [([1] * 8, 18), ([1] * 8 + [300, 2], 20)], ids=["decode", "mixed"]
)
def test_a_whole_layer_with_deltanet_takes_at_most_20_launches(counts, most):
    spec = spec_of("Qwen3-Next-80B-A3B")
    (launches,) = layer_launches(replace(spec, layers=spec.layers[:1]), counts).values()
    names = [launch.name for launch in launches]
    assert "_scan_tokens" in names and ("_scan_chunks" in names) == (max(counts) > 1)
    assert len(names) <= most, names


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_compile_within_shared_memory_and_without_spills(capability, tmp_path):
    trials = trials_of(model_on(1).decoder, torch.device("cpu"), 8192)
    with compiled_for(capability) as kernels:
        for name, trial in trials:
            if name in ("convolution", "selective_scan", "gated_norm"):
                trial(TRITON)
    assert len(kernels) == 5
    for kernel in kernels.values():
        used, ptx = resources(kernel, tmp_path), kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        # `tiles.chunks` says why they keep out of tensor memory.
        assert ("mma" in ptx) == ("chunks" in kernel.name) and "tcgen05" not in ptx, kernel.name


def test_a_warmed_model_compiles_nothing_while_it_serves():
    model = model_on(1)
    model.kernels, state = TRITON, [1] * model.decoder.plan.state_blocks
    with specializations() as kernels:
        warm_up(model)
        warmed, step = set(kernels), PaddedStep(model.decoder, TRITON, 32, 8208)
        for shape in step.shapes:
            step.compute(step.load_padding(shape))
        for counts in ([1], [1, 1, 1, 16, 33], [2048]):
            model.logits(
                [ScheduledChunk([1] * count, 8192, [1] * 640, GREEDY, state=state) for count in counts]
            )
    assert warmed and kernels == warmed


def test_the_step_of_ranks_that_share_a_group_can_be_captured():
    decoder = model_on(4).decoder
    step, state = PaddedStep(decoder, TRITON, 8, 4096), [7] * decoder.plan.state_blocks
    chunks = [
        ScheduledChunk([7 + i] * 3, 1000 * i + 5, list(range(1, 257)), GREEDY, drafts=2, state=state)
        for i in range(4)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert "_scan_tokens" in [name for name, *_ in launches]
    assert captured(step, chunks, 8) == with_padding_alone
