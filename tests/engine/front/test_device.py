"""The front finds its GPU through the real `cuda-bindings`, here over the stand-in driver."""

from functools import partial
from unittest import mock

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import Device, find_devices, room
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import UUIDS


@in_cuda_process
def test_a_gpu_is_found_by_default_by_number_and_by_uuid_and_a_missing_one_is_explained():
    first, second = (Device("cuda", uuid, 2**34, uuid, 90) for uuid in UUIDS)
    assert find_devices(None, 1) == [first]
    assert find_devices(["cuda"], 2) == [first, second]
    assert find_devices([UUIDS[1], "cuda:0"], 2) == [second, first]
    with pytest.raises(Unservable, match=f"sees {UUIDS[0]}.*gpu.injection"):
        find_devices(["GPU-cccccccc-1111-2222-3333-444444444444"], 1)
    with pytest.raises(Unservable, match="there is no cuda:2"):
        find_devices(None, 4)
    with pytest.raises(Unservable, match="one GPU twice"):
        find_devices([UUIDS[1], "cuda:1"], 2)


@in_cuda_process
def test_a_gpus_cpus_are_those_that_the_kernel_lists_for_its_pci_address(tmp_path):
    for address, cpus in {"feed:3a:00.0": "0-2,8,10-11\n", "feed:3b:00.0": "\n"}.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "local_cpulist").write_text(cpus)
    with mock.patch("hotseat_engine.front.device._PCI_DEVICES", tmp_path):
        assert [device.near_cpus for device in find_devices(["cuda"], 2)] == [(0, 1, 2, 8, 10, 11), ()]


def test_without_a_gpu_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [device.kind for device in find_devices(None, 2)] == ["cpu", "cpu"]


def test_each_rank_gets_a_cpu_device_of_the_size_given_or_else_a_part_of_the_machine():
    two = partial(find_devices, ranks=2)
    assert [device.label for device in two(["cpu:900"])] == ["cpu-900", "cpu-900-1"]
    assert (room(two(["cpu:900"]), None), room(two(["cpu:900", "cpu:500"]), 0.5)) == (900, 250)
    unsized = two(["cpu"])
    assert room(unsized, None) == unsized[0].memory // 2


@pytest.mark.parametrize(
    ("names", "words"),
    [(["cuda:1"], "is 2, and --device names 1"), (["cpu"] * 3, "names 3"), (["cpu", "cuda:0"], "one kind")],
)
def test_devices_that_do_not_match_the_ranks_are_refused(names, words):
    with pytest.raises(Unservable, match=words):
        find_devices(names, 2)
