"""Where a GPU's weight image waits: pinned in host memory at sleep level 1, and on disk at level 2."""

from collections.abc import Callable, Collection

from hotseat_engine.errors import Unservable
from hotseat_engine.memory.cuda import Pinned
from hotseat_engine.memory.host import host_memory, near
from hotseat_engine.memory.image import Image, PinnedImage, StreamedImage
from hotseat_engine.memory.image_file import ImageFile, ImageFiles
from hotseat_engine.models.footprint import MiB

_STAGING = 64 * MiB


class WeightStore:
    """Owns the pinning of a GPU worker's weight image, and moves the image between its two files.

    At level 1 it pins the pages of the front's file in memory, so the host holds the weights only once.
    A move empties no file before the other is whole, so a worker may die at any point of it. Read
    `image_file.py` next.
    """

    def __init__(
        self,
        files: ImageFiles,
        cpus: Collection[int],
        synchronize: Callable[[], None],
        progress: Callable[[], None],
    ) -> None:
        # The image stays at the level that the worker before was last told.
        self.level = 1 if files.in_memory.whole else 2
        self._files = files
        self._cpus = cpus
        self._synchronize = synchronize
        self._progress = progress
        # The whole image, or the buffer that it is streamed through.
        self._pinned: Pinned | None = None

    def at(self, level: int) -> Image:
        """Moves the image to this sleep level. The earlier memory is released only after that succeeds."""
        files = self._files
        with near(self._cpus):
            pinned = self._pin_image() if level == 1 else self._pin_staging()
        self.close()
        self._pinned, self.level = pinned, level
        if level == 1:
            return PinnedImage(pinned.memory)
        files.in_memory.clear()
        return StreamedImage(files.on_disk, pinned.memory, self._synchronize)

    def close(self) -> None:
        if self._pinned is not None:
            self._synchronize()
            self._pinned.close()
            self._pinned = None

    def _pin_image(self) -> Pinned:
        files = self._files
        _fill(files.in_memory, files.on_disk)
        try:
            return Pinned(files.in_memory.mapped(), "the weights", "set sleepLevel to 2", self._progress)
        except Unservable:
            if files.on_disk.whole:
                files.in_memory.clear()
            raise

    def _pin_staging(self) -> Pinned:
        files = self._files
        _fill(files.on_disk, files.in_memory)
        staging = host_memory(min(_STAGING, files.on_disk.size))
        return Pinned(staging, "reading the weights", "run fewer on this machine", self._progress)


def _fill(target: ImageFile, source: ImageFile) -> None:
    if not target.whole:
        target.write([(0, source.mapped())])
