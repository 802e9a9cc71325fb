"""A GPU below sm_80, which has no bfloat16."""

import json
from unittest import mock

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front import prepare
from hotseat_engine.front.device import Device
from tests.asking import ask
from tests.engine.references import save_tiny
from tests.engine.worker.inprocess import options_of
from tests.models import write_tiny_model
from tests.processes import engine_alone
from tests.standins import cuda_worker


def prepared_for(capabilities, model, *flags):
    devices = [Device("cuda", f"GPU-{each}", 2**34, f"GPU-{each}", each) for each in capabilities]
    with mock.patch.object(prepare, "find_devices", return_value=devices):
        return prepare.prepare(options_of(model, f"-tp={len(devices)}", *flags), [7] * len(devices), print)


def test_a_bfloat16_model_is_served_in_float16_on_the_reference_kernels_and_says_so(tmp_path, saboteur):
    model = write_tiny_model(tmp_path / "model", dtype="bfloat16", max_position_embeddings=64)
    saboteur.plan({"when": "trial"})
    environment = cuda_worker.environment(tmp_path, saboteur, capability=75)
    with engine_alone(tmp_path, model, "--max-num-seqs=2", **environment) as engine:
        assert ask(engine.api, 0, tokens=4).completion_tokens == 4
        problem = json.loads(engine.http("/health")[1])["problem"]
        assert all(words in problem for words in ("in float16 on the reference kernels", "is sm_75"))
        assert (engine.metric("hotseat_degraded"), engine.crashes, saboteur.struck) == (1, [], [0])


@pytest.mark.parametrize(
    ("capabilities", "flags", "dtype", "reference", "reason"),
    [
        ([80], ["--dtype=bfloat16"], "bfloat16", False, None),
        ([80], ["--dtype=bfloat16", "--kernels=reference"], "bfloat16", True, None),
        ([86, 75], ["--dtype=bfloat16"], "float16", True, "OldGPU"),
        ([75], ["--dtype=bfloat16", "--kernels=reference"], "float16", True, "OldGPU"),
        ([75], ["--dtype=float32"], "float32", True, "OldGPU"),
        ([75], ["--dtype=float16", "--kernels=reference"], "float16", True, None),
    ],
)
def test_the_oldest_gpu_decides_for_all_ranks_and_what_was_asked_for_is_no_problem(
    capabilities, flags, dtype, reference, reason, tiny_model
):
    prepared = prepared_for(capabilities, tiny_model, *flags)
    assert {(setup.spec.dtype, setup.reference_kernels) for setup in prepared.setups} == {(dtype, reference)}
    assert (prepared.problem and prepared.problem.reason) == reason


def test_gemma_is_refused_in_float16_and_served_in_float32(tmp_path):
    save_tiny("gemma 3", tmp_path)
    with pytest.raises(Unservable, match="Set dtype to float32") as caught:
        prepared_for([75], tmp_path, "--dtype=bfloat16")
    assert caught.value.problem.reason == "UnsupportedGPU"
    assert prepared_for([75], tmp_path, "--dtype=float32").setup.spec.dtype == "float32"
