"""The ways in which a wake copies the weight image into the arena."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.memory.host import HUGE_PAGE, pinned_pieces
from hotseat_engine.memory.image_file import ImageFile

# One thread copies out of the page cache at a fraction of the bus's rate, and leaves a disk's queue empty.
_READERS = 8
# A row fits in a core's cache.
_ROW = 2**17


class Image(Protocol):
    # True if a copy continues after `copy` returns, until the device is synchronized.
    asynchronous: bool

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        """Copies this range of the image to the same range of `memory`."""


class PinnedImage:
    """An image in pinned memory, which a GPU fetches by itself."""

    asynchronous = True

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        for piece in pinned_pieces(start, stop):
            memory[piece].copy_(self._data[piece], non_blocking=True)


class MappedImage:
    """An image in a mapped file, for the CPU. Nothing writes to it, so the kernel may reclaim its pages."""

    asynchronous = False

    def __init__(self, file: ImageFile) -> None:
        self._data = file.mapped()

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        # `index_select` gives each row to `memcpy`, on torch's threads. That beats the loop in `copy_`.
        rows, rest = divmod(stop - start, _ROW)
        source, target = (
            each[start : stop - rest].view(torch.int64).view(rows, _ROW // 8) for each in (self._data, memory)
        )
        torch.index_select(source, 0, torch.arange(rows), out=target)
        memory[stop - rest : stop] = self._data[stop - rest : stop]


class FileImage:
    """An image on disk, read straight into host memory. It owns the threads that read it."""

    asynchronous = False

    def __init__(self, file: ImageFile, threads: int = _READERS) -> None:
        self._file = file
        self._threads = threads
        self._readers = ThreadPoolExecutor(threads, "hotseat-reader")

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        self.read(memory[start:stop], start)

    def read(self, into: Tensor, offset: int) -> None:
        # Each thread gets whole huge pages, so that no two of them fault on the same one.
        share = -(-len(into) // (self._threads * HUGE_PAGE)) * HUGE_PAGE
        reads = [
            self._readers.submit(self._file.read, into[first : first + share], offset + first)
            for first in range(0, len(into), share)
        ]
        # Even if one fails, no other may still be writing when the caller unmaps the memory.
        wait(reads)
        for read in reads:
            read.result()


class StreamedImage:
    """An image on disk. One half of a pinned buffer is read into while the other crosses to the GPU."""

    asynchronous = True

    def __init__(self, file: ImageFile, buffer: Tensor, synchronize: Callable[[], None]) -> None:
        self._image = FileImage(file)
        self._stride = len(buffer) // 2
        self._halves = itertools.cycle(buffer.chunk(2))
        self._synchronize = synchronize

    def copy(self, memory: Tensor, start: int, stop: int) -> None:
        for offset in range(start, stop, self._stride):
            half = next(self._halves)[: min(stop - offset, self._stride)]
            self._image.read(half, offset)
            # The next read overwrites the other half, whose transfer must have ended.
            self._synchronize()
            memory[offset : offset + len(half)].copy_(half, non_blocking=True)
