"""The front finds its GPU through the real `cuda-bindings`, here over the stand-in driver."""

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import Device, find_device
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import UUIDS


@in_cuda_process
def test_a_gpu_is_found_by_default_by_number_and_by_uuid_and_a_missing_one_is_explained():
    assert find_device(None) == Device("cuda", UUIDS[0], 2**34)
    assert find_device("cuda:1") == find_device(UUIDS[1]) == Device("cuda", UUIDS[1], 2**34)
    with pytest.raises(Unservable, match=f"sees {UUIDS[0]}.*gpu.injection"):
        find_device("GPU-cccccccc-1111-2222-3333-444444444444")


def test_without_a_gpu_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_device(None).kind == "cpu"
    assert find_device("cpu:900Mi") == Device("cpu", "cpu", 900 * 2**20)
