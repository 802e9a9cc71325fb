import json
import sys

import pytest

from e2e.standins import gpus
from hotseat_operator.health.devices import MARGIN_BYTES, ProbeFailed, parse_gpus
from hotseat_operator.health.pods import without_processes
from hotseat_operator.local.devices import choose_devices
from hotseat_operator.local.errors import CannotStart
from tests.processes import ROOT

MiB = 2**20


def gpu(uuid, total="81559 MiB", reserved="<reserved>329 MiB</reserved>", mig="Disabled"):
    return (
        f'<gpu id="00000000:18:00.0"><product_name>NVIDIA H100</product_name><uuid>{uuid}</uuid>'
        f"<mig_mode><current_mig>{mig}</current_mig></mig_mode>"
        f"<fb_memory_usage><total>{total}</total>{reserved}</fb_memory_usage></gpu>"
    )


def test_capacity_is_the_total_less_the_drivers_share_and_a_margin():
    listed = [
        gpu("GPU-a"),
        gpu("GPU-b", mig="Enabled"),
        gpu("Unknown Error"),
        gpu("GPU-d", "N/A"),
        gpu("GPU-e", reserved=""),
    ]
    found = parse_gpus(
        f"WARNING: infoROM is corrupted\n<?xml ?>\n<nvidia_smi_log>{''.join(listed)}</nvidia_smi_log>"
    )
    assert [(each.index, each.uuid, each.capacity + MARGIN_BYTES) for each in found] == [
        (0, "GPU-a", (81559 - 329) * MiB),
        (4, "GPU-e", 81559 * MiB),
    ]


def test_a_complaint_in_place_of_xml_is_passed_on():
    with pytest.raises(ProbeFailed, match="Driver/library version mismatch"):
        parse_gpus("Failed to initialize NVML: Driver/library version mismatch\n")


async def test_up_takes_the_visible_gpus_or_those_that_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert list(await choose_devices([])) == ["cpu-0"]
    with pytest.raises(CannotStart, match="no nvidia-smi"):
        await choose_devices(["cuda:0"])

    description = gpus.describe(3)
    (tmp_path / "gpus.json").write_text(json.dumps(description))
    (tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\nexec {sys.executable} {ROOT}/e2e/standins/nvidia_smi.py "$@"\n'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("STANDIN_GPUS", str(tmp_path / "gpus.json"))
    uuids = [each["uuid"] for each in description["gpus"]]

    async def chosen(*flags):
        return [
            device.uuid if device.kind == "cuda" else name
            for name, device in (await choose_devices(flags)).items()
        ]

    assert await chosen() == uuids
    assert await chosen("cpu:1Gi", uuids[2], "cpu:2Gi") == [uuids[2], "cpu-0", "cpu-1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert await chosen("cuda:0") == [uuids[2]]
    with pytest.raises(CannotStart, match="cuda:2 is not a visible GPU"):
        await chosen("cuda:2")


def test_a_pod_has_ended_only_when_no_process_is_in_its_cgroup(tmp_path):
    for pid, cgroup in enumerate(
        ["0::/../kubepods-burstable-podaa_11.slice/x.scope", "4:memory:/kubepods/podbb-22/x"]
    ):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / str(pid) / "cgroup").write_text(cgroup)
    assert without_processes(["aa-11", "bb-22", "cc-33"], tmp_path) == ["cc-33"]
