"""The probe and the Xid listener, against a stand-in nvidia-smi and NVML."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from e2e.standins import nvidia_smi
from hotseat_operator.api.gpu_health import Health, HealthSettings
from hotseat_operator.health.probe import Prober
from hotseat_operator.health.verdicts import findings
from hotseat_operator.health.watch import HealthWatch
from tests.operator.commands import hotseat
from tests.operator.health.test_formats import SAMPLES
from tests.processes import run
from tests.standins.machine import GpuMachine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return GpuMachine(tmp_path, 4).enter(monkeypatch)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def start(machine):
    tasks = []

    async def started(**settings):
        watch = HealthWatch(HealthSettings.model_validate({"probeInterval": "10ms"} | settings), lambda: None)
        tasks.append(asyncio.create_task(watch.run(discover=True)))
        await until(lambda: machine.opened == [0, 1, 2, 3])
        return watch

    yield started
    tasks[0].cancel()
    with pytest.raises(asyncio.CancelledError):
        await tasks[0]


def healths(watch):
    return [gpu.history.health for gpu in watch.gpus.values()]


def faults(watch):
    return [health.fault and health.fault.reason for health in healths(watch)]


@pytest.mark.parametrize("stops", [False, True], ids=["driver 580", "driver 550"])
async def test_the_others_are_read_beside_lost_gpus(machine, stops):
    machine.set(stopsAtLostGpu=stops)
    machine.set(0, 2, lost=True)
    machine.set(3, power="ERR!")
    sighting = await Prober(60).probe()
    by_bus = sorted(sighting.gpus, key=lambda gpu: gpu.bus_id)
    assert [[each.reason for each in findings(gpu)] for gpu in by_bus] == [
        ["Lost"],
        [],
        ["Lost"],
        ["SensorError"],
    ]
    assert [(gpu.index, gpu.uuid) for gpu in by_bus[1::2]] == [(1, machine.uuids[1]), (3, machine.uuids[3])]
    assert sighting.node_fault is None


async def test_a_probe_that_will_not_die_is_not_waited_for_and_no_second_one_starts(machine, monkeypatch):
    machine.set(hangs=True)
    prober, spared = Prober(0.2), []
    with monkeypatch.context() as unkillable:
        unkillable.setattr(os, "killpg", lambda group, number: spared.append(group))
        for _ in range(3):
            assert "did not answer" in (await prober.probe()).node_fault
    (group,) = spared
    os.killpg(group, signal.SIGKILL)
    await until(lambda: psutil.Process(group).status() == psutil.STATUS_ZOMBIE)
    machine.program("echo No devices were found")
    assert (await prober.probe()).node_fault == "no devices were found"


@pytest.mark.parametrize(
    "script",
    ["yes", "head -c 9999 /dev/urandom", "kill -SEGV $$", "echo '<nvidia_smi_log></nvidia_smi_log>'"],
)
async def test_nonsense_is_a_fault_of_the_node_and_of_no_gpu(machine, start, script):
    watch = await start()
    machine.program(script)
    await until(lambda: watch.node_fault and all(health.unobserved for health in healths(watch)))
    assert faults(watch) == [None] * 4


async def test_the_table_alone_does_not_clear_a_fault_that_only_the_report_shows(machine, start):
    watch = await start(cleanPeriod="1ms")
    machine.set(1, recoveryAction="Reset")
    await until(lambda: faults(watch)[1])
    machine.program(f'[ "$1" = -q ] && exit 139; exec {sys.executable} -S {nvidia_smi.__file__}')
    await until(lambda: watch.node_fault)
    assert healths(watch)[1].fault.awaits_reset


async def test_gpus_are_known_by_uuid_when_their_indexes_shift(machine, start):
    watch = await start()
    machine.set(3, power="ERR!")
    machine.set(gpus=machine.node["gpus"][1:])
    await until(lambda: faults(watch) == ["Missing", None, None, "SensorError"])
    watch.forget_if_absent(machine.uuids[0])
    watch.forget_if_absent(machine.uuids[3])
    assert faults(watch) == [None, None, "SensorError"]


async def test_the_watch_sees_the_fabric_and_uncorrected_errors(machine, start):
    watch = await start(fabricTimeout="1h")
    machine.set(0, fabricState="Completed", fabricStatus="Success", lifetimeUncorrectedErrors=7)
    machine.set(1, fabricState="In Progress")
    machine.set(2, fabricState="Completed", fabricStatus="Insufficient Resources")
    machine.set(3, uncorrectedErrors=1)
    await until(lambda: faults(watch) == [None, None, "FabricError", "UncorrectedECC"])
    assert [bool(health.unconfirmed) for health in healths(watch)] == [False, True, False, False]
    machine.set(1, fabricState="Completed", fabricStatus="Success")
    await until(lambda: healths(watch)[:2] == [Health()] * 2)


async def test_a_driver_that_knows_no_fabric_is_still_read(machine):
    machine.set(driver="470.57.02")
    machine.set(1, uncorrectedErrors=2)
    refused = subprocess.run(["nvidia-smi", "--query-gpu=fabric.state", "--format=csv"], capture_output=True)
    assert b"is not a valid field" in refused.stdout
    sighting = await Prober(60).probe()
    found = [[each.reason for each in findings(gpu)] for gpu in sighting.gpus]
    assert (found, sighting.node_fault) == ([[], ["UncorrectedECC"], [], []], None)


async def test_xids_come_from_nvml_and_a_faulty_gpu_is_let_go_for_its_reset(machine, start):
    watch = await start(probeInterval="1h")
    machine.set(3, recoveryAction="Reset")
    for index, xid in [(0, 13), (0, 43), (1, 63), (2, 79), (3, 154)]:
        machine.xid(index, xid)
    await until(lambda: faults(watch) == [None, None, "Lost", "ResetRequired"] and machine.opened == [0, 1])
    assert [health.warning for health in healths(watch)[:2]] == [None, "Xid 63"]


def test_the_command_judges_this_machine_or_a_file_and_says_so_by_its_status(machine, tmp_path):
    assert run("hotseat", "health").returncode == 0
    machine.set(1, power="ERR!")
    result = hotseat("health", "-o", "json")
    gpu = json.loads(result.stdout)["gpus"][1]
    assert (result.exit_code, gpu["index"], gpu["uuid"], gpu["busId"], gpu["verdict"]) == (
        1,
        1,
        machine.uuids[1],
        "00000000:11:00.0",
        "faulty",
    )

    shown = hotseat("health", "-", input=SAMPLES["table.txt"]).stdout
    assert "1 00000000:2A:00.0 NVIDIA H100 PCIe faulty nvidia-smi shows ERR! for power" in " ".join(
        shown.split()
    )
    assert "GPU 1, 4: " in shown
    for refused, words in [
        (hotseat("health", "-", input="hello"), "does not look like"),
        (hotseat("health", tmp_path), "Is a directory"),
    ]:
        assert (refused.exit_code, words in refused.stderr, refused.stdout) == (2, True, "")
