"""Which device the engine runs on, and how much of it there is. CUDA is asked in a child process."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hotseat_engine.contract import DeviceKind, parse_size
from hotseat_engine.errors import Unservable


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    # `cpu`, or the GPU's UUID.
    name: str
    memory: int


def find_device(name: str | None) -> Device:
    if name is not None and name.startswith("cpu"):
        return _cpu(name.partition(":")[2])
    probe = subprocess.run(
        [sys.executable, "-P", "-m", "hotseat_engine.worker.probe", name or "cuda:0"],
        capture_output=True,
        text=True,
        check=False,
    )
    if probe.returncode == 0:
        uuid, memory = probe.stdout.split()
        return Device("cuda", uuid, int(memory))
    if name is None:
        return _cpu("")
    raise Unservable("GPUNotFound", probe.stderr.strip()[-1500:], transient=True)


def _cpu(size: str) -> Device:
    if size:
        return Device("cpu", "cpu", parse_size(size))
    found = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    available = int(found[1]) * 1024 if found else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return Device("cpu", "cpu", available // 2)
