"""Which devices the engine runs on, and how large they are. CUDA is asked in a child process."""

import contextlib
import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hotseat_engine.config.gpu_names import gpu_index
from hotseat_engine.config.options import LOAD_TIMEOUT
from hotseat_engine.contract import DeviceKind
from hotseat_engine.errors import Unservable
from hotseat_engine.front.workers.stall import Stall
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS
from hotseat_shared.linux.host_memory import default_cpu_memory
from hotseat_shared.sizes import parse_size

log = logging.getLogger(__name__)

_GPU_UTILIZATION = 0.9
_GPU_MARGIN = 512 * 2**20
_PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    # This is `cpu`, or the GPU's UUID.
    name: str
    memory: int
    # Engines that run alone and have the same label share the device.
    label: str
    # A GPU's compute capability, such as 75 for sm_75.
    capability: int | None = None
    # The CPUs of a GPU's NUMA node, if the kernel tells them.
    near_cpus: tuple[int, ...] = ()

    def most(self, utilization: float | None) -> int:
        """The most that an engine takes when it runs alone. A CPU device's size is a budget already."""
        return int(self.memory * (utilization or (_GPU_UTILIZATION if self.kind == "cuda" else 1)))

    @property
    def capacity(self) -> int:
        """What all engines that run alone on the device may hold together."""
        return self.memory - (_GPU_MARGIN if self.kind == "cuda" else 0)


def find_devices(names: list[str] | None, ranks: int, timeout: float = LOAD_TIMEOUT) -> list[Device]:
    """Finds a device for each rank.

    A single `cpu:SIZE` gives every rank a device of that size, and `cuda` stands for the first GPUs.
    """
    names = names or []
    on_cpu = [name.startswith("cpu") for name in names]
    if names == ["cuda"]:
        names = [f"cuda:{rank}" for rank in range(ranks)]
    elif on_cpu == [True]:
        names = names * ranks
    if names and len(names) != ranks:
        raise Unservable(
            "InvalidArguments",
            f"--tensor-parallel-size is {ranks}, and --device names {len(names)}. Give one for each rank.",
        )
    if any(on_cpu):
        if not all(on_cpu):
            raise Unservable(
                "InvalidArguments", "--device names both the CPU and a GPU. Ranks need one kind."
            )
        return _cpus(names)
    gpus, fault = _visible_gpus(timeout)
    if not names and not gpus:
        log.info("using the CPU, since CUDA shows no GPU (%s)", fault)
        return _cpus(["cpu"] * ranks)
    uuids = list(gpus)
    found = [uuids[gpu_index(name, uuids, fault)] for name in names or map("cuda:{}".format, range(ranks))]
    if len(set(found)) < ranks:
        raise Unservable("InvalidArguments", "--device names one GPU twice. Each rank needs its own.")
    return [gpus[uuid] for uuid in found]


def _visible_gpus(timeout: float) -> tuple[dict[str, Device], str | None]:
    """Returns the GPUs by UUID, and the error if CUDA does not start."""
    probe = _probe(timeout)
    lines = [line.split() for line in probe.stdout.splitlines() if line.startswith("GPU-")]
    gpus = {
        uuid: Device("cuda", uuid, int(memory), uuid, int(sm), _cpus_near(address))
        for uuid, memory, sm, address in lines
    }
    fault = (probe.stderr.strip().splitlines() or ["the probe died"])[-1][:300] if probe.returncode else None
    return gpus, fault


def _cpus_near(pci_address: str) -> tuple[int, ...]:
    """Reads a list of CPUs such as `0-15,32-47`. It is blank for a node that has none."""
    try:
        listed = (_PCI_DEVICES / pci_address / "local_cpulist").read_text()
    except OSError:
        return ()
    ranges = [each.split("-") for each in listed.replace(",", " ").split()]
    return tuple(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _probe(timeout: float) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "hotseat_engine.worker.devices.probe"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    stall = Stall(process.pid, timeout)
    while not stall.is_stuck():
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=BEAT_SECONDS)
            return subprocess.CompletedProcess(command, process.returncode, output, errors)
    process.kill()
    # A probe that is stuck in the driver cannot end, so the wait for it is short.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=1)
    raise Unservable(
        "GPUUnavailable",
        f"CUDA made no progress in listing the GPUs for {timeout:.0f} s. Check that nvidia-smi answers. "
        "If it is only slow, raise --load-timeout.",
        transient=True,
    )


def _cpus(names: list[str]) -> list[Device]:
    """Labels each CPU device by its size and its rank. Ranks without a size share one device."""
    devices, unsized = [], default_cpu_memory()
    for rank, name in enumerate(names):
        size = name.partition(":")[2]
        memory = parse_size(size) if size else unsized
        label = f"cpu-{memory}-{rank}".removesuffix("-0") if size else "cpu"
        devices.append(Device("cpu", "cpu", memory, label))
    return devices


def room(devices: list[Device], utilization: float | None) -> int:
    """The most that each rank may take."""
    labels = [device.label for device in devices]
    return min(device.most(utilization) // labels.count(device.label) for device in devices)
