"""The CPU as a device: a host arena, an image in a file, and as many threads as may run."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.ipc.heartbeat import HeartbeatWriter, Phase
from hotseat_engine.ipc.messages import KERNELS_FAILED
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.host import HostBacking, host_memory
from hotseat_engine.memory.image import FileImage, Image, MappedImage
from hotseat_engine.memory.image_file import ImageFile, ImageFiles
from hotseat_engine.worker.devices.interface import Fingerprint, ImageStore, WarmUp
from hotseat_engine.worker.devices.object_cache import ObjectFolder
from hotseat_engine.worker.distributed.collectives import Gloo
from hotseat_engine.worker.execution.device_model import DeviceModel
from hotseat_engine.worker.execution.fallback import fall_back
from hotseat_engine.worker.execution.model import LoadedModel
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_shared.linux.heap import trim_heap


@dataclass
class _FileStore:
    """The image is always in a file. Sleep level 1 maps the file, and level 2 reads it at each wake."""

    file: ImageFile
    level: int

    def at(self, level: int) -> Image:
        self.level = level
        # Even on one core, a second reader keeps the disk busy while the first copies.
        return MappedImage(self.file) if level == 1 else FileImage(self.file, max(torch.get_num_threads(), 2))


class CpuDevice:
    """The CPU as a `WorkerDevice`."""

    def __init__(self, setup: WorkerSetup, heartbeat: HeartbeatWriter) -> None:
        self._setup = setup
        self._heartbeat = heartbeat

    def reserve(self, size: int, chunk: int) -> HostBacking:
        return HostBacking(size, chunk)

    def connect(self, setup: WorkerSetup) -> Gloo:
        return Gloo(setup.ranks)

    def store_weights(self, files: ImageFiles) -> ImageStore:
        return _FileStore(files.on_disk, self._setup.sleep_level)

    def host_pool(self) -> tuple[Tensor, Problem | None]:
        return host_memory(self._setup.footprint.host_kv), None

    def warm_up(self, setup: WorkerSetup, model: DeviceModel) -> WarmUp:
        if not setup.fast_kernels:
            return WarmUp(setup.footprint, None)
        self._heartbeat.enter(Phase.KERNELS)
        return WarmUp(setup.footprint, _compile_kernels(model, setup.kernel_cache))

    def verify(self, model: DeviceModel, expected: Fingerprint | None) -> None:
        """Does nothing. A plain copy needs no proof, and a step would take longer than the wake."""

    def synchronize(self) -> None:
        """Work on the CPU has ended when its call returns."""

    def trim(self) -> None:
        trim_heap()

    def close(self) -> None:
        """Does nothing, since its memory is released with the last tensor that views it."""


def _compile_kernels(model: DeviceModel, cache: str | None) -> Problem | None:
    """Gives the model the compiled kernels, or says why not: a sandbox may refuse to run new code."""
    try:
        # These are imported late, so that no other worker loads LLVM.
        from hotseat_engine.worker.execution.replays import DecodeReplays
        from hotseat_kernels.cpu import compiler
        from hotseat_kernels.cpu.kernels import BY_DTYPE

        if cache:
            compiler.cache = ObjectFolder(Path(cache))
        model.kernels = BY_DTYPE[model.network.spec.dtype]
        # A rank that gave up in mid-step would leave the others in a collective.
        if model.network.spec.shard.ranks == 1:
            model.use_kernels()
            if isinstance(model, LoadedModel):
                model.replays = DecodeReplays(model.decoder, model.kernels)
    except Exception as error:
        model.kernels = REFERENCE
        return fall_back(KERNELS_FAILED, "serving with plain torch, without compiled kernels", error)
    return None


def limit_threads(root: Path = Path("/"), ranks: int = 1) -> None:
    """Keeps torch's threads within the cgroup's CPU quota. By default it would start one for every core."""
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)), *_quotas(root))
        torch.set_num_threads(max(math.floor(cores / ranks), 1))


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU limit, in cores, of this process's cgroup and of each one above it that has a limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join((root / mount / folder / name).read_text() for name in files).split()
                if quota.isdigit():
                    yield int(quota) / int(period)
