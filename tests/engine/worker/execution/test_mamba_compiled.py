"""Granite 4 H Small's Mamba-2 layers compile for real GPUs, and a graph can capture their step."""

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.checkpoint.pretrained import config_of
from hotseat_engine.models.families.granite import granite4
from hotseat_engine.models.sharding import sharded
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import PaddedStep, graph_sizes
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
    "capability", [pytest.param(each, marks=[pytest.mark.long] * (each != 90)) for each in SHARED_MEMORY]
)
def test_the_scan_compiles_within_shared_memory_and_without_spills(capability, tmp_path):
    trials = trials_of(model_on(1).decoder, torch.device("cpu"), 8192)
    with compiled_for(capability) as kernels:
        next(trial for name, trial in trials if "selective_scan" in name)(TRITON)
    (kernel,) = kernels.values()
    used = resources(kernel, tmp_path)
    assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024
    assert used["STACK"] == used["LOCAL"] == 0


def test_a_warmed_model_compiles_nothing_while_it_serves():
    model = model_on(1)
    model.kernels, state = TRITON, [1] * model.decoder.plan.state_blocks
    with specializations() as kernels:
        warm_up(model)
        warmed, step = set(kernels), PaddedStep(model.decoder, TRITON, 32, 8208)
        for size in graph_sizes(32):
            step.compute(step.load([], size, blocks=1))
        for counts in ([1], [1, 1, 1, 16, 33], [2048]):
            model.logits(
                [ScheduledChunk([1] * count, 8192, [1] * 640, GREEDY, state=state) for count in counts]
            )
    assert warmed and kernels == warmed


def test_the_step_of_ranks_that_share_a_group_can_be_captured():
    decoder = model_on(4).decoder
    step, state = PaddedStep(decoder, TRITON, 8, 4096, 3), [7] * decoder.plan.state_blocks
    chunks = [
        ScheduledChunk([7 + i] * 3, 1000 * i + 5, list(range(1, 257)), GREEDY, drafts=2, state=state)
        for i in range(4)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert "_delta_rule" in [name for name, *_ in launches]
    assert captured(step, chunks, 8) == with_padding_alone
