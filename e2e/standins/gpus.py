"""The JSON file that describes a node's stand-in GPUs. The stand-ins follow its changes while they run."""

import json
import sys
import uuid
from pathlib import Path
from typing import Any

# The ways in which NVIDIA's software may be set up on a node, each with the RuntimeClasses that it makes.
STACKS = {
    "cdi": ["nvidia", "nvidia-cdi", "nvidia-legacy"],  # the GPU Operator's default from 25.10 on
    "legacy": ["nvidia"],  # CDI off, its default up to 25.3
    "nri": [],  # CDI on, with the NRI plug-in
    "bottlerocket": [],  # NVIDIA's is the default runtime, and ignores an unprivileged container's variable
}
WITH_CDI = ("cdi", "nri")


def describe(count: int = 2, memory_mib: int = 4096) -> dict[str, Any]:
    """A node of healthy GPUs. Readings are text, printed as they stand, so that a test can plant a fault."""
    return {
        "stack": "cdi",
        "managementNamespaces": ["gpu-operator"],  # those that the NRI plug-in gives management devices to
        "replicas": 1,  # how often time-slicing offers each GPU
        "driver": "595.91.07",
        "contextMiB": 0,  # what each engine holds while it sleeps, as a CUDA context would
        "gpus": [
            {
                "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'stand-in {minor}')}",
                "minor": minor,
                "busId": f"00000000:{0x10 + minor:02X}:00.0",
                "product": "NVIDIA Stand-in",
                "memoryMiB": memory_mib,
                "reservedMiB": 64,
                "power": "61.50 W",
                "temperature": "34 C",
                "performanceState": "P0",
                "fan": "N/A",
                "utilization": "0 %",
                "recoveryAction": "None",
                "migSlices": 0,
            }
            for minor in range(count)
        ],
    }


def advertised(node: dict[str, Any]) -> dict[str, int]:
    """The plug-in's ids for nvidia.com/gpu, each with its GPU's minor. Its MIG strategy is `single`."""
    devices = {}
    for gpu in node["gpus"]:
        slices = [
            f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, gpu['uuid'] + str(n))}" for n in range(gpu["migSlices"])
        ]
        replicas = [f"::{n}" for n in range(node["replicas"])] if node["replicas"] > 1 else [""]
        devices |= {name + replica: gpu["minor"] for name in slices or [gpu["uuid"]] for replica in replicas}
    return devices


def write(file: Path, node: dict[str, Any]) -> None:
    """Replaces the file in one step, so that no reader sees half of it."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(node, indent=2))
    draft.chmod(0o644)
    draft.replace(file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), describe(int(sys.argv[2]), int(sys.argv[3])))
