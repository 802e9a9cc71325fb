"""What the runner asks of a device. `cpu.py` and `gpu.py` implement it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from hotseat_engine.contract import Footprint, Problem
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.arena import Backing
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.image_file import ImageFiles
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.worker.execution.device_model import DeviceModel

# A checksum of the weights, and the bits of one small step's result.
Fingerprint = tuple[int, bytes]


@dataclass(frozen=True)
class WarmUp:
    """What a device has found out by warming a model up."""

    footprint: Footprint
    # Why the model serves on a slower path, if it does.
    problem: Problem | None
    # What the model must give again after each wake. It is None on a device that does not verify wakes.
    fingerprint: Fingerprint | None = None


class ImageStore(Protocol):
    """Keeps the weight image, from which each wake refills the arena."""

    # The sleep level that the image is at.
    level: int

    def at(self, level: int) -> Image:
        """Returns the image for this sleep level. The one before is no longer usable, unless this raises."""


class WorkerDevice(Protocol):
    """A load calls `connect`, `store_weights`, `host_pool`, `reserve` and `warm_up`, in that order."""

    def connect(self, setup: WorkerSetup) -> Collectives:
        """Connects to the devices of the other ranks, and returns once they have answered."""

    def store_weights(self, files: ImageFiles) -> ImageStore:
        """Takes on a weight image that is whole."""

    def host_pool(self) -> tuple[Tensor, Problem | None]:
        """Returns the host memory that KV is offloaded to, and why it is less than planned, if it is."""

    def reserve(self, size: int, chunk: int) -> Backing:
        """Reserves the arena's addresses, to which memory is later mapped `chunk` bytes at a time."""

    def warm_up(self, setup: WorkerSetup, model: DeviceModel) -> WarmUp:
        """Readies a loaded model to serve, on the fastest path that works, and measures its footprint."""

    def verify(self, model: DeviceModel, expected: Fingerprint | None) -> None:
        """Raises unless a woken model gives the numbers that it gave when it was warmed up."""

    def synchronize(self) -> None:
        """Waits for all the work that has been launched."""

    def trim(self) -> None:
        """Gives back what allocators have kept from past steps."""

    def close(self) -> None:
        """Lets go of the weight image and the host pool."""
