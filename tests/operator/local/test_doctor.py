import json

import pytest

from hotseat_engine.contract import Toolchain
from hotseat_operator.local import doctor
from tests.operator.commands import hotseat
from tests.standins.machine import GpuMachine

CUDA_BUILD = Toolchain("2.13.0+cu130", "13.0", [75, 80, 90], "3.7.1", None)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return GpuMachine(tmp_path, 3).enter(monkeypatch)


def checks():
    result = hotseat("doctor", "-o", "json")
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["passed"])
    return [(check["name"], check["result"], check["message"]) for check in report["checks"]]


@pytest.fixture
def cuda_build(monkeypatch):
    """The torch that is installed here may be any build."""
    monkeypatch.setattr(doctor, "read_toolchain", lambda: CUDA_BUILD)


def test_it_asks_the_installed_torch_and_compiles_as_triton_would(machine, monkeypatch):
    found = {name: (result, message) for name, result, message in checks()}
    assert (found["driver"][0], found["compiler"][0]) == ("ok", "ok")
    assert found["torch"][1].startswith("torch 2.")

    monkeypatch.setenv("CC", "/no/such/compiler")
    assert "/no/such/compiler" in doctor.read_toolchain().compiler_fault


def test_each_gpu_is_judged_by_its_compute_capability(machine, cuda_build):
    for index, capability in enumerate(["9.0", "7.5", "7.0"]):
        machine.set(index, computeCapability=capability)
    gpus = [(result, message) for name, result, message in checks() if name == "compute capability"]
    assert [result for result, _ in gpus] == ["ok", "warning", "failed"]
    assert "float16" in gpus[1][1]
    assert "only from sm_75 on" in gpus[2][1]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"driver": "570.86.15"}, "CUDA 13 needs 580 or later"),
        ({"says": "Failed to initialize NVML: Driver/library version mismatch"}, "version mismatch"),
    ],
)
def test_an_old_or_broken_driver_fails(machine, cuda_build, fault, words):
    machine.set(**fault)
    name, result, message = checks()[0]
    assert (name, result, words in message) == ("driver", "failed", True)


def test_a_clusters_flags_need_a_cluster():
    result = hotseat("doctor", "--image", "debian")
    assert (result.exit_code, "--kubeconfig" in result.output) == (1, True)
