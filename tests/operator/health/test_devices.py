import pytest

from hotseat_operator.health.devices import MARGIN_BYTES, device_of
from hotseat_operator.health.formats.paste import parse
from hotseat_operator.local.devices import choose_devices
from hotseat_operator.local.errors import CannotStart
from tests.standins.machine import GpuMachine

MiB = 2**20


def gpu(number, uuid=None, total="81559 MiB", reserved="<reserved>329 MiB</reserved>", mig="Disabled"):
    return (
        f'<gpu id="00000000:1{number}:00.0"><product_name>NVIDIA H100</product_name>'
        f"<uuid>{uuid or f'GPU-{number:08}-0000-0000-0000-000000000000'}</uuid>"
        f"<mig_mode><current_mig>{mig}</current_mig></mig_mode>"
        f"<fb_memory_usage><total>{total}</total>{reserved}</fb_memory_usage>"
        "<bar1_memory_usage><total>256 MiB</total></bar1_memory_usage></gpu>"
    )


def test_capacity_is_the_total_less_the_drivers_share_and_a_margin():
    listed = [
        gpu(0),
        gpu(1, mig="Enabled"),
        gpu(2, "Unknown Error"),
        gpu(3, total="N/A"),
        gpu(4, reserved=""),
    ]
    sighting = parse(f"<nvidia_smi_log><attached_gpus>5</attached_gpus>{''.join(listed)}</nvidia_smi_log>")
    assert [
        (each.index, each.capacity + MARGIN_BYTES) for each in filter(None, map(device_of, sighting.gpus))
    ] == [
        (0, (81559 - 329) * MiB),
        (4, 81559 * MiB),
    ]


async def test_up_takes_the_visible_gpus_or_those_that_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert list(await choose_devices([], 60)) == ["cpu-0"]
    with pytest.raises(CannotStart, match="no nvidia-smi"):
        await choose_devices(["cuda:0"], 60)

    machine = GpuMachine(tmp_path, 3).enter(monkeypatch)
    uuids = machine.uuids

    async def chosen(*flags):
        return [
            device.uuid if device.kind == "cuda" else name
            for name, device in (await choose_devices(flags, 60)).items()
        ]

    assert await chosen() == uuids
    assert await chosen("cpu:1Gi", uuids[2], "cpu:2Gi") == [uuids[2], "cpu-0", "cpu-1"]
    known = (await choose_devices([], 60)).values()
    machine.set(1, lost=True)
    assert (await chosen(), await chosen("cuda:2")) == (uuids[::2], uuids[2:])
    assert [device.uuid for device in (await choose_devices([], 60, known)).values()] == uuids
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    assert await chosen("cuda:0") == [uuids[2]]
    with pytest.raises(CannotStart, match="cuda:2 is not a visible GPU"):
        await chosen("cuda:2")
    machine.set(says="Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(CannotStart, match="driver/library version mismatch"):
        await chosen()
