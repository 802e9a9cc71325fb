"""A layer with experts on a GPU: how many launches it takes, and whether its kernels fit."""

import pytest
import torch
from msgspec.structs import replace

from benchmarks.gpu_step.steps import layer_launches, spec_of
from hotseat_kernels.checks.trials import Trials
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.worker.execution.test_quantized_kernels import META, assert_fit, in_fp8
from tests.kernels.test_experts import ROUTINGS
from tests.standins.launches import compiled_for


@pytest.mark.parametrize("quantized", [False, True])
def test_a_whole_layer_with_experts_takes_at_most_14_launches(quantized):
    spec = spec_of("Qwen3-30B-A3B")
    spec = replace(spec, layers=spec.layers[:2])
    spec = in_fp8(spec) if quantized else spec
    for counts in ([1], [1] * 64, [1] * 8 + [100], [2048]):
        (launches,) = layer_launches(spec, counts).values()
        assert len(launches) <= 14, [launch.name for launch in launches]


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 120])
def test_each_kind_of_routing_compiles_without_spills(capability, tmp_path):
    with compiled_for(capability) as kernels:
        for name in ("Gemma 4", "GLM", "groups"):
            Trials(torch.bfloat16, META).route(*ROUTINGS[name])(TRITON)
    assert_fit(kernels, capability, tmp_path)
