"""The files that hold a rank's weight image. They belong to the front, and so outlive every worker."""

import mmap
import os
import tempfile
from collections.abc import Iterable
from typing import BinaryIO

import torch
from torch import Tensor

from hotseat_engine.contract import keeps_image_on_disk
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.host import HUGE_PAGE, near
from hotseat_shared.linux.memory_file import memory_file
from hotseat_shared.sizes import format_size

# Offsets in the image, each with its bytes.
Parts = Iterable[tuple[int, Tensor]]


class ImageFile:
    """Owns a handle on one file for the image, on disk or in memory.

    The image's last byte is written last, so only a whole image has the full size. A process that dies as it
    writes thus leaves no file that could be taken for whole.
    """

    def __init__(self, descriptor: int | None, size: int, *, in_memory: bool = False) -> None:
        """Without a `descriptor`, the file is a temporary one of this object's own."""
        self.size = size
        self._in_memory = in_memory
        self._file = _open(descriptor, in_memory=in_memory)

    @property
    def whole(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == self.size

    def write(self, parts: Parts) -> None:
        """Writes with system calls, since a full disk would raise SIGBUS in a write through a mapping."""
        descriptor, end, last_byte = self._file.fileno(), self.size - 1, bytes(1)
        try:
            self.clear()
            for offset, part in _in_large_pages(parts, self.size):
                data, done = part.numpy().data, 0
                if offset <= end < offset + len(data):
                    data, last_byte = data[:-1], bytes(data[-1:])
                while done < len(data):
                    done += os.pwrite(descriptor, data[done:], offset + done)
            os.pwrite(descriptor, last_byte, end)
        except OSError as error:
            self.clear()
            raise self._no_room(error) from error

    def read(self, into: Tensor, offset: int) -> None:
        data, done = into.numpy().data, 0
        while done < len(data):
            if not (count := os.preadv(self._file.fileno(), [data[done:]], offset + done)):
                raise OSError("the weight image on disk is cut short")
            done += count

    def mapped(self) -> Tensor:
        """The image's bytes, which nothing may write to. The mapping is writable for torch and for CUDA."""
        # CUDA pins pages for writing, which would copy each page of a private mapping.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE if self._in_memory else mmap.MAP_PRIVATE
        return torch.frombuffer(mmap.mmap(self._file.fileno(), self.size, flags), dtype=torch.uint8)

    def clear(self) -> None:
        """Gives the file's room back. No mapping of it may be used again."""
        os.ftruncate(self._file.fileno(), 0)

    def close(self) -> None:
        self._file.close()

    def _no_room(self, error: OSError) -> Unservable:
        failed = f"cannot write the weight image of {format_size(self.size)} to"
        if self._in_memory:
            advice = "Give the engine more memory, or set sleepLevel to 2."
            return Unservable(
                "HostMemory", f"{failed} host memory: {error.strerror}. {advice}", transient=True
            )
        advice = "Make room there, or give the engine a larger disk."
        return Unservable("ImageNotWritten", f"{failed} disk: {error.strerror}. {advice}", transient=True)


class ImageFiles:
    """Owns a rank's two files. The one in memory is for a GPU at sleep level 1, and the other for the rest.

    Once the image has been made, at least one of them is always whole.
    """

    def __init__(self, setup: WorkerSetup) -> None:
        size = setup.image_size
        self.on_disk = ImageFile(setup.image_fd, size)
        self.in_memory = ImageFile(setup.memory_fd, size, in_memory=True)
        self._setup = setup

    @property
    def whole(self) -> bool:
        return self.in_memory.whole or self.on_disk.whole

    def make(self, parts: Parts) -> None:
        """Makes the image anew, where the setup's sleep level keeps it. It does not touch the device."""
        setup = self._setup
        self.on_disk.clear()
        self.in_memory.clear()
        on_disk = keeps_image_on_disk("cpu" if setup.device == "cpu" else "cuda", setup.sleep_level)
        with near(setup.near_cpus):
            (self.on_disk if on_disk else self.in_memory).write(parts)

    def close(self) -> None:
        self.on_disk.close()
        self.in_memory.close()


def _in_large_pages(parts: Parts, size: int) -> Parts:
    """Yields the parts, and before each one zeros for the huge pages that it is the first to begin or end in.

    The page cache sizes a page by the first write to it, and a wake reads large pages much faster.
    """
    zeros, begun = torch.zeros(HUGE_PAGE, dtype=torch.uint8), set[int]()
    for offset, part in parts:
        edges = {edge - edge % HUGE_PAGE for edge in (offset, offset + len(part) - 1) if len(part)}
        yield from ((page, zeros[: size - page]) for page in edges - begun)
        begun |= edges
        yield offset, part


def _open(descriptor: int | None, *, in_memory: bool) -> BinaryIO:
    if descriptor is not None:
        return os.fdopen(os.dup(descriptor), "r+b")
    return os.fdopen(memory_file("hotseat-image"), "r+b") if in_memory else tempfile.TemporaryFile()
