"""Where a GPU's weight image waits: pinned in host memory at sleep level 1, and in a file at level 2."""

from collections.abc import Callable
from typing import BinaryIO

from torch import Tensor

from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.cuda import Pinned
from hotseat_engine.memory.host import pinned_pieces
from hotseat_engine.memory.image import (
    FileImage,
    Image,
    MemoryImage,
    Parts,
    StreamedImage,
    image_file,
    pinned_image,
)
from hotseat_engine.models.footprint import MiB

_STAGING = 64 * MiB


class WeightStore:
    """Owns the pinned memory and the file that hold a GPU worker's weight image.

    `fill` makes the image at load, and `at` moves it to another sleep level. Each returns the `Image` that a
    wake copies from, and the one returned before is then invalid. Read `image.py` next.
    """

    def __init__(
        self, setup: WorkerSetup, synchronize: Callable[[], None], progress: Callable[[], None]
    ) -> None:
        self._setup = setup
        self._size = setup.footprint.weights
        self._synchronize = synchronize
        self._progress = progress
        self._file: BinaryIO | None = None
        # The whole image, or the buffer that it is streamed through.
        self._pinned: Pinned | None = None

    def fill(self, parts: Parts) -> Image:
        """Makes the image from `parts`, unless an earlier worker has left it complete in the file."""
        setup = self._setup
        if setup.sleep_level == 1 and setup.image_fd is None:
            return pinned_image(self._pin(1), parts)
        self._file = image_file(setup.image_fd, self._size, parts, written=setup.checksum is not None)
        return self.at(setup.sleep_level)

    def at(self, level: int) -> Image:
        """Moves the image to this sleep level. If it has no file yet, one is written first."""
        if self._file is None:
            assert self._pinned is not None
            self._file = image_file(
                self._setup.spare_fd, self._size, [(0, self._pinned.memory)], written=False
            )
        pinned = self._pin(level)
        if level == 2:
            return StreamedImage(self._file, pinned, self._synchronize)
        for piece in pinned_pieces(0, self._size):
            FileImage(self._file).copy(pinned, piece.start, piece.stop)
            self._progress()
        return MemoryImage(pinned, pinned=True)

    def close(self) -> None:
        self._unpin()
        if self._file is not None:
            self._file.close()

    def _pin(self, level: int) -> Tensor:
        """Pins the memory that this level needs. The earlier memory is released only after that succeeds."""
        if level == 1:
            pinned = Pinned(self._size, "the weights", "set sleepLevel to 2", self._progress)
        else:
            size = min(_STAGING, self._size)
            pinned = Pinned(size, "reading the weights", "run fewer on this machine", self._progress)
        self._unpin()
        self._pinned = pinned
        return pinned.memory

    def _unpin(self) -> None:
        if self._pinned is not None:
            self._synchronize()
            self._pinned.close()
            self._pinned = None
