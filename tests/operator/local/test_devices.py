import pytest

from hotseat_operator.local.devices import choose_devices
from hotseat_operator.local.errors import CannotStart
from tests.standins.machine import GpuMachine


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


@pytest.mark.parametrize(
    ("flag", "words"), [("cpu:900", "give it a unit"), ("cpu:900MB", "'900MB' is not a size")]
)
async def test_a_bad_size_is_refused(flag, words):
    with pytest.raises(CannotStart, match=words):
        await choose_devices([flag], 60)
