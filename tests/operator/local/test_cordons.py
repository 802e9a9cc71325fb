"""`hotseat up` takes GPUs out of service, for a fault or for a person, and loses no request."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from e2e.standins import nvidia_smi
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import status, write
from tests.operator.resources import manifest
from tests.processes import free_port, run, serving
from tests.sabotage import Sabotage
from tests.standins.machine import GpuMachine

LAUNCH_FAILURE = {"error": "CUDA error: unspecified launch failure"}


def gpu_of_the_model(up):
    shown = status(up)
    (replica,) = shown["models"][0]["replicas"]
    return [gpu["name"] for gpu in shown["gpus"]].index(replica["gpus"][0])


def cordoned(up):
    return [index for index, gpu in enumerate(status(up)["gpus"]) if gpu["cordoned"]]


def answers(up, harm=lambda: None):
    """Sends two streamed requests and a plain one, and calls `harm` once both streams have begun."""
    begun = threading.Semaphore(0)

    def one(seed):
        return ask(
            up.api, seed, tokens=60, stream=seed > 0, on_chunk=lambda count: count == 3 and begun.release()
        )

    with ThreadPoolExecutor(3) as pool:
        running = pool.map(one, range(3))
        assert all(begun.acquire(timeout=120) for _ in range(2))
        harm()
        return list(running)


def arguments(folder, *flags):
    model = write_tiny_model(folder / "m")
    return ["hotseat", "up", "-f", write(folder, manifest("m", model=str(model))), *flags]


def test_a_model_leaves_faulty_gpus_says_when_it_cannot_and_comes_back(tmp_path):
    machine, slow = GpuMachine(tmp_path, 2), {"sleep": 0.02}
    # Only an engine's report, or an Xid, brings a probe about.
    command = arguments(tmp_path, "--health=probeInterval=1h", "--health=cleanPeriod=1ms")
    with serving(tmp_path, *command, **machine.environment) as up:
        up.wait_until(lambda: up.http("/health")[0] == 200)
        expected, first = answers(up), gpu_of_the_model(up)
        second = 1 - first

        def sicken():
            machine.set(first, power="ERR!")
            machine.sabotage.plan(LAUNCH_FAILURE)
            up.wait_until(lambda: cordoned(up))
            machine.sabotage.plan()

        machine.sabotage.plan(slow)
        assert answers(up, sicken) == expected
        up.wait_until(lambda: cordoned(up) == [first] and gpu_of_the_model(up) == second)
        assert "ERR! for power" in status(up)["gpus"][first]["message"]
        assert up.metric("hotseat_gpu_cordoned") == up.metric("hotseat_gpu_faults_total") == 1
        up.wait_until(lambda: not status(up)["gpus"][first]["bookings"] and machine.opened == [second])

        # In mid-stream, the last GPU goes too.
        machine.sabotage.plan({"sleep": 0.2})
        with pytest.raises(openai.APIError, match="fits on no GPU in service"):
            ask(up.api, 1, tokens=900, on_chunk=lambda count: count == 2 and machine.xid(second, 79))
        with pytest.raises(openai.InternalServerError, match="is cordoned"):
            ask(up.api, 1)
        assert (status(up)["models"][0]["ready"], status(up)["models"][0]["reason"]) == (
            False,
            "GPUOutOfService",
        )
        up.wait_until(lambda: not up.workers)

        machine.sabotage.plan()
        fronts, uuid = up.descendants("serve"), machine.uuids[second]
        refused = hotseat("uncordon", machine.uuids[first], "--url", up.url)
        assert "stays out of service: nvidia-smi shows ERR! for power" in refused.stdout
        assert hotseat("uncordon", uuid, "--was-reset", "--url", up.url).exit_code == 0
        up.wait_until(lambda: cordoned(up) == [first])
        assert (answers(up), up.descendants("serve")) == (expected, fronts)


def test_a_gpu_takes_no_replica_until_it_has_joined_its_fabric(tmp_path):
    machine = GpuMachine(tmp_path, 1)
    machine.set(0, fabricState="In Progress")
    # The probes are slow, so that a placement that did not wait for the first would come before it.
    machine.program(f'sleep 1; exec {sys.executable} -S {nvidia_smi.__file__} "$@"')
    with serving(tmp_path, *arguments(tmp_path, "--health=probeInterval=1s"), **machine.environment) as up:
        up.wait_until(lambda: up.http("/health"))
        up.wait_until(lambda: status(up)["models"][0]["reason"] == "GPUOutOfService")
        assert "has not joined its NVLink fabric" in status(up)["models"][0]["message"]
        assert (cordoned(up), up.descendants("serve")) == ([], [])
        machine.set(0, fabricState="Completed", fabricStatus="Success")
        up.wait_until(lambda: up.descendants("serve"))
        assert up.metric("hotseat_gpu_faults_total") == 0


def test_a_person_cordons_a_device_under_streams_and_that_outlasts_a_restart(tmp_path):
    command, sabotage = arguments(tmp_path, "--device=cpu:64Mi", "--device=cpu:64Mi"), Sabotage(tmp_path)
    with serving(tmp_path, *command, **sabotage.environment) as up:
        up.wait_until(lambda: up.http("/health")[0] == 200)
        expected = answers(up)
        # Slow streams stay open through the move, and leave the cores to the engine that is starting.
        sabotage.plan({"sleep": 0.03})
        done = hotseat("cordon", "cpu-0", "--url", up.url)
        assert (done.stdout, up.url in done.stderr) == ("cpu-0 cordoned\n", True)
        while len(status(up)["models"][0]["replicas"]) > 1:
            assert answers(up) == expected
        sabotage.plan()
        assert (gpu_of_the_model(up), answers(up)) == (1, expected)
        unknown = hotseat("cordon", "cpu-7", "--url", up.url)
        assert (unknown.exit_code, "there are: cpu-0, cpu-1" in unknown.stderr) == (1, True)
    with serving(tmp_path, *command) as up:
        assert up.wait_until(lambda: cordoned(up)) == [0]
        assert hotseat("uncordon", "cpu-0", "--url", up.url).stdout == "cpu-0 uncordoned\n"

    (record,) = (tmp_path / "state" / "gpus").iterdir()
    assert json.loads(record.read_text())["spec"] == {"unschedulable": False}
    record.write_text("{")
    refused = run(*command, f"--port={free_port()}", f"--state-dir={tmp_path / 'state'}")
    assert (refused.returncode, str(record) in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flag", "words"),
    [("cleanperiod=1m", "those are: probeInterval"), ("cleanPeriod=60", "cleanPeriod: must be a duration")],
)
def test_a_bad_health_setting_is_named(tmp_path, flag, words):
    refused = hotseat("up", "-f", write(tmp_path, manifest()), "--health", flag)
    assert (refused.exit_code, words in refused.stderr) == (1, True)
