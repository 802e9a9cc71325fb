"""The weight image: made once at load, and copied into the arena at every wake."""

import itertools
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import BinaryIO, Protocol

import torch
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.memory.host import pinned_pieces
from hotseat_shared.sizes import format_size

# Offsets in the image, each with its bytes.
Parts = Iterable[tuple[int, Tensor]]


class Image(Protocol):
    # True if a copy continues after `copy` returns, until the device is synchronized.
    asynchronous: bool

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        """Copies this range of the image to the same range of `memory`."""


class MemoryImage:
    """An image that the host can address: pinned memory, or a file mapping."""

    def __init__(self, data: Tensor, *, pinned: bool) -> None:
        self._data = data
        self.asynchronous = pinned

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        for piece in pinned_pieces(start, stop):
            memory[piece].copy_(self._data[piece], non_blocking=self.asynchronous)


class FileImage:
    """An image on disk, read straight into host memory."""

    asynchronous = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        _read(self._file, memory[start:stop], start)


class StreamedImage:
    """An image on disk. One half of a pinned buffer is read into while the other crosses to the GPU."""

    asynchronous = True

    def __init__(self, file: BinaryIO, buffer: Tensor, synchronize: Callable[[], None]) -> None:
        self._file = file
        self._stride = len(buffer) // 2
        self._halves = itertools.cycle(buffer.chunk(2))
        self._synchronize = synchronize

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        for offset in range(start, stop, self._stride):
            half = next(self._halves)[: min(stop - offset, self._stride)]
            _read(self._file, half, offset)
            # The next read overwrites the other half, whose transfer must have ended.
            self._synchronize()
            memory[offset : offset + len(half)].copy_(half, non_blocking=True)


def pinned_image(pinned: Tensor, parts: Parts) -> MemoryImage:
    for offset, part in parts:
        pinned[offset : offset + len(part)] = part
    return MemoryImage(pinned, pinned=True)


def mapped(file: BinaryIO) -> MemoryImage:
    """Maps the image's file. Nothing writes to the mapping, so the kernel may reclaim its pages."""
    # The mapping is copy-on-write only because torch takes no read-only buffer.
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return MemoryImage(torch.frombuffer(mapping, dtype=torch.uint8), pinned=False)


def image_file(descriptor: int | None, size: int, parts: Parts, *, written: bool) -> BinaryIO:
    """Opens the image in `descriptor`, or in a temporary file, and writes it unless it is there."""
    try:
        file = tempfile.TemporaryFile() if descriptor is None else os.fdopen(os.dup(descriptor), "r+b")  # noqa: SIM115
        if not written or os.fstat(file.fileno()).st_size != size:
            _write(file.fileno(), size, parts)
    except OSError as error:
        raise Unservable(
            "ImageNotWritten",
            f"cannot write the weight image of {format_size(size)} to disk: {error.strerror}. "
            "Make room there, or give the engine a larger disk.",
            transient=True,
        ) from error
    return file


def _read(file: BinaryIO, into: Tensor, offset: int) -> None:
    data, done = into.numpy().data, 0
    while done < len(data):
        if not (count := os.preadv(file.fileno(), [data[done:]], offset + done)):
            raise OSError("the weight image on disk is cut short")
        done += count


def _write(descriptor: int, size: int, parts: Parts) -> None:
    """Writes with system calls, since a full disk would raise SIGBUS in a write through a mapping."""
    os.ftruncate(descriptor, 0)
    try:
        os.ftruncate(descriptor, size)
        for offset, part in parts:
            data, done = part.numpy().data, 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)
    except OSError:
        os.ftruncate(descriptor, 0)
        raise
