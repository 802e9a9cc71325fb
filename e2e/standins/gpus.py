"""The JSON file that describes a node's stand-in GPUs. The stand-ins follow its changes while they run."""

import json
import sys
import uuid
from pathlib import Path
from typing import Any


def describe(count: int = 2, memory_mib: int = 4096) -> dict[str, Any]:
    """A node of healthy GPUs. Readings are text, printed as they stand, so that a test can plant a fault."""
    return {
        "cdi": True,  # whether the device plug-in names CDI devices, besides setting NVIDIA_VISIBLE_DEVICES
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
            }
            for minor in range(count)
        ],
    }


def write(file: Path, node: dict[str, Any]) -> None:
    """Replaces the file in one step, so that no reader sees half of it."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(node, indent=2))
    draft.chmod(0o644)
    draft.replace(file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), describe(int(sys.argv[2]), int(sys.argv[3])))
