"""Prints each visible GPU's UUID, memory and compute capability. It makes no context, so needs no grant."""

import sys
import uuid
from typing import Any

from cuda.bindings import driver

_CAPABILITY = (
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
)


def _result(status: Any, *results: Any) -> Any:
    if status != driver.CUresult.CUDA_SUCCESS:
        sys.exit(status.name)
    return results[0] if results else None


if __name__ == "__main__":
    _result(*driver.cuInit(0))
    for index in range(_result(*driver.cuDeviceGetCount())):
        device = _result(*driver.cuDeviceGet(index))
        identity = uuid.UUID(bytes=bytes(_result(*driver.cuDeviceGetUuid(device)).bytes))
        major, minor = (_result(*driver.cuDeviceGetAttribute(part, device)) for part in _CAPABILITY)
        print(f"GPU-{identity}", _result(*driver.cuDeviceTotalMem(device)), 10 * major + minor)
