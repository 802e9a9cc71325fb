"""What the kit's benchmarks do only on a GPU, as far as that can be shown without one."""

from dataclasses import replace

import pytest

from benchmarks.gpu_serving.floors import Floors
from benchmarks.gpu_serving.model import write_model
from benchmarks.gpu_serving.plan import layers_that_fit, plan_for
from benchmarks.gpu_serving.report import Report
from benchmarks.gpu_serving.served import check_engines, serve
from hotseat_engine.models.footprint import estimate
from hotseat_engine.selftest.report import ON_GPU
from tests.standins.machine import GpuMachine

GiB = 2**30


def test_on_an_h100_a_model_has_its_whole_context_and_leaves_room_for_a_sleeper_only(tmp_path, monkeypatch):
    GpuMachine(tmp_path, 1, memory_mib=81559).enter(monkeypatch)
    plan = plan_for("cuda:0", quick=False, layers=32)
    footprint = estimate(plan.spec, "cuda", max_model_len=131072, max_num_seqs=128, max_batch_tokens=4096)
    assert (plan.spec, plan.spec.max_positions) == (ON_GPU.model, 131072)
    assert footprint.minimum < plan.exclusive_grant < footprint.maximum
    left = plan.capacity - footprint.used(plan.exclusive_grant)
    assert footprint.overhead <= left < footprint.overhead + footprint.weights / 10


@pytest.mark.parametrize(("gpu", "host", "layers"), [(78, 120, 32), (22, 120, 22), (78, 30, 19), (2, 120, 1)])
def test_a_small_gpu_or_host_gets_fewer_layers(gpu, host, layers):
    assert layers_that_fit(gpu * GiB, host * GiB) == layers


def test_the_floors_of_llama_8b_follow_from_its_parameter_counts():
    floors = Floors(ON_GPU.model, copy_rate=50e9, bandwidth=3e12, flops=700e12)
    # A decode reads 7.505 billion weights, and 128Ki of KV for each token.
    assert floors.decode(16, 1000) == pytest.approx((15.01e9 + 16_000 * 2**17) / 3e12, rel=1e-3)
    # A prefill multiplies each token by the layers' 6.98 billion, and attends to half of the square.
    attention = 32 * 2 * 4096 * 32768**2
    assert floors.prefill(1, 32768) == pytest.approx((2 * 6.98e9 * 32768 + attention) / 700e12, rel=1e-3)


def test_an_engine_that_fell_back_to_the_reference_kernels_fails_the_benchmark_on_a_gpu(
    tmp_path, monkeypatch
):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('no compiler here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    plan, report = plan_for("cpu", quick=True), Report(None)
    with serve(plan, write_model(tmp_path, plan.spec), ["a"], report) as served:
        assert report.failures == []
        check_engines(served, replace(plan, device="cuda:0"), report)
    (failure,) = report.failures
    assert failure.startswith("not on Triton's kernels and CUDA graphs: ")
    assert failure.endswith("no compiler here")
