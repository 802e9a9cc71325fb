"""What the runner asks of a device. `cpu.CpuDevice` and `gpu.GpuDevice` answer."""

from typing import Protocol

from torch import Tensor

from hotseat_engine.contract import Footprint, Problem
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Backing
from hotseat_engine.memory.image import Image, Parts
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.worker.execution.model import Model


class WorkerDevice(Protocol):
    def reserve(self, size: int, chunk: int) -> Backing: ...

    def connect(self, setup: WorkerSetup) -> Collectives:
        """To the devices of the other ranks, which have met already. It returns once they have answered."""

    def image(self, setup: WorkerSetup, parts: Parts) -> Image: ...

    def set_sleep_level(self, level: int) -> Image:
        """The image for the other sleep level. The one before is no longer usable, unless this raises."""

    def host_pool(self, size: int, block_bytes: int) -> Tensor:
        """Host memory for KV to wait in."""

    def warm_up(self, setup: WorkerSetup, model: Model) -> tuple[Footprint, Problem | None]:
        """Readies a loaded model to serve. Returns its footprint, and why it is slow, if it is."""

    def verify(self, model: Model) -> None:
        """Raises unless a woken model gives the numbers that it gave when it was warmed up."""

    def synchronize(self) -> None: ...

    def trim(self) -> None:
        """Gives back what allocators have kept from past steps."""

    def close(self) -> None: ...
