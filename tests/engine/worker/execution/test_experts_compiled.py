"""A layer with experts on a GPU: how many launches it takes, and whether its kernels fit."""

import pytest
import torch

from benchmarks.gpu_step.steps import layer_launches, spec_of
from hotseat_kernels.checks.trials import Trials
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.worker.execution.test_quantized_kernels import META, assert_fit
from tests.kernels.test_experts import ROUTINGS
from tests.standins.launches import compiled_for


def names(spec, counts):
    (launches,) = layer_launches(spec, counts).values()
    return [launch.name for launch in launches]


@pytest.mark.parametrize("counts", [[1], [1] * 64, [1] * 8 + [300], [2048]], ids=sum)
def test_a_whole_layer_with_experts_takes_at_most_14_launches(counts):
    assert len(names(spec_of("Qwen3-30B-A3B"), counts)) <= 14


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_each_kind_of_routing_compiles_without_spills(capability, tmp_path):
    with compiled_for(capability) as kernels:
        for name in ("Gemma 4", "GLM", "groups"):
            Trials(torch.bfloat16, META).route(*ROUTINGS[name])(TRITON)
    assert_fit(kernels, capability, tmp_path)
