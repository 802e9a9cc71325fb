"""Describes the card and the versions, in a process of its own so that the kit's holds nothing on the GPU.

python -m gpu_kit.machine DEVICE FILE
"""

import json
import os
import platform
import sys
from importlib import import_module, metadata
from pathlib import Path

import pynvml
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from gpu_kit.install import FROM_THE_MACHINE
from hotseat_engine.errors import Unservable
from hotseat_shared.linux.host_memory import physical_memory


def versions() -> dict[str, str | None]:
    found = {name: str(import_module(name).__version__) for name in FROM_THE_MACHINE}
    for needed in map(Requirement, metadata.requires("hotseat") or []):
        if needed.name in found and Version(found[needed.name]).base_version not in needed.specifier:
            sys.exit(
                f"this Python has {needed.name} {found[needed.name]}, and Hotseat needs {needed.specifier}. "
                "Set PYTHON to one with a later release."
            )
    own = {name: metadata.version(name) for name in ("hotseat", "cuda-bindings")}
    return {"python": platform.python_version(), "cuda": torch.version.cuda} | found | own


def gpu(name: str) -> dict[str, object]:
    from hotseat_engine.worker.devices.gpu import find_gpu

    try:
        card = torch.cuda.get_device_properties(find_gpu(name))
    except Unservable as error:
        # The rest of the engine's message is advice for a cluster.
        cause = str(error).partition(" In a cluster,")[0]
        sys.exit(f"no GPU: {cause} To try the kit without a GPU, give --device cpu.")
    return {
        "name": card.name,
        "uuid": f"GPU-{card.uuid}",
        "memoryBytes": card.total_memory,
        "computeCapability": f"{card.major}.{card.minor}",
        "driver": _driver(),
    }


def _driver() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def host() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memoryBytes": physical_memory(),
        "kernel": platform.release(),
    }


if __name__ == "__main__":
    device, file = sys.argv[1:]
    found = {"versions": versions(), "card": None if device == "cpu" else gpu(device), "host": host()}
    Path(file).write_text(json.dumps(found))
