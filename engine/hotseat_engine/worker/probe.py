"""Prints each visible GPU's UUID and memory, for the front. It makes no context, so it needs no grant."""

import sys
import uuid
from typing import Any

from cuda.bindings import driver


def _result(status: Any, *results: Any) -> Any:
    if status != driver.CUresult.CUDA_SUCCESS:
        sys.exit(status.name)
    return results[0] if results else None


if __name__ == "__main__":
    _result(*driver.cuInit(0))
    for index in range(_result(*driver.cuDeviceGetCount())):
        device = _result(*driver.cuDeviceGet(index))
        identity = uuid.UUID(bytes=bytes(_result(*driver.cuDeviceGetUuid(device)).bytes))
        print(f"GPU-{identity}", _result(*driver.cuDeviceTotalMem(device)))
