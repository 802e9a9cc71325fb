"""Prints each GPU's UUID, memory, capability and PCI address. It makes no context, so needs no grant."""

import sys
import uuid
from typing import Any

from cuda.bindings import driver

_CAPABILITY = (
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
)
_PCI_ADDRESS = (
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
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
        domain, bus, slot = (_result(*driver.cuDeviceGetAttribute(part, device)) for part in _PCI_ADDRESS)
        memory = _result(*driver.cuDeviceTotalMem(device))
        print(f"GPU-{identity}", memory, 10 * major + minor, f"{domain:04x}:{bus:02x}:{slot:02x}.0")
