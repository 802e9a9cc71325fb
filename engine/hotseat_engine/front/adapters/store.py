"""Keeps packed adapters in two files that workers inherit, so that an adapter outlives its source."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import weakref

import numpy as np

from hotseat_engine.errors import Unservable
from hotseat_engine.front.adapters.packing import Packed
from hotseat_engine.ipc.messages import StoredAdapter
from hotseat_shared.linux.memory_file import memory_file
from hotseat_shared.sizes import format_size

# FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE. Python has no call that takes them.
_PUNCH_HOLE = 3
_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class AdapterStore:
    """Owns a file in memory, and one on disk for the adapters beyond the limit on memory.

    No place in a file is used twice. An adapter's pages are given back once nothing refers to its
    `StoredAdapter`: neither the registry, nor a request in the journal or on its way there.
    """

    def __init__(self, disk_fd: int) -> None:
        self.fds = self._memory_fd, self._disk_fd = memory_file("hotseat-adapters"), disk_fd
        self.in_memory = 0
        self._end = 0

    async def put(self, packed: Packed, memory_limit: int) -> StoredAdapter:
        size = len(packed.slots[0]) + -len(packed.slots[0]) % mmap.ALLOCATIONGRANULARITY
        total = size * len(packed.slots)
        fits = self.in_memory + total <= memory_limit
        fd = self._memory_fd if fits else self._disk_fd
        stored = StoredAdapter(packed.digest, fd, self._end, size, packed.tower_tensor)
        self._end += total
        self.in_memory += total * fits
        weakref.finalize(stored, self._dropped, asyncio.get_running_loop(), stored.fd, stored.offset, total)
        try:
            await asyncio.to_thread(_write, stored, packed.slots)
        except OSError as error:
            where = "in host memory" if fits else "on disk"
            message = f"cannot keep its {format_size(total)} {where}: {error.strerror}. Make room there."
            raise Unservable("HostMemory", message, transient=True) from None
        return stored

    async def read_ahead(self, stored: StoredAdapter, ranks: int) -> None:
        """Brings an adapter from the disk into the page cache, so that no worker waits for it in its turn."""
        if stored.fd == self._disk_fd:
            flags, size = mmap.MAP_SHARED | mmap.MAP_POPULATE, stored.size * ranks
            await asyncio.to_thread(lambda: mmap.mmap(stored.fd, size, flags, offset=stored.offset).close())

    def _dropped(self, loop: asyncio.AbstractEventLoop, fd: int, offset: int, size: int) -> None:
        """The garbage collector may call this on any thread, and after the loop has closed."""
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._free, fd, offset, size)

    def _free(self, fd: int, offset: int, size: int) -> None:
        self.in_memory -= size * (fd == self._memory_fd)
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop().run_in_executor(None, _libc.fallocate, fd, _PUNCH_HOLE, offset, size)


def _write(stored: StoredAdapter, slots: list[np.ndarray]) -> None:
    for rank, slot in enumerate(slots):
        start, done = stored.offset + rank * stored.size, 0
        # The last byte comes first, so that the file covers all that a worker maps.
        os.pwrite(stored.fd, bytes(1), start + stored.size - 1)
        while done < len(slot):
            done += os.pwrite(stored.fd, slot[done:].data, start + done)
