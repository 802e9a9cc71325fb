"""Host memory: where its pages lie, and the arena's back end on the CPU, whose released chunks fault."""

import contextlib
import ctypes
import errno
import math
import mmap
import os
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from hotseat_engine.memory.arena import OutOfMemory

HUGE_PAGE = 2**21
# Drivers refuse to pin a very large range in one call.
_PIECE = 2**30
# Python's mmap module lacks these two.
_MAP_NORESERVE = 0x4000
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def host_memory(size: int) -> Tensor:
    """Returns untouched zero bytes, on huge pages if the kernel has them. They live as long as the tensor."""
    # The mapping is private, because a shared mapping keeps its pages through MADV_DONTNEED.
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    return memory.narrow(0, -memory.data_ptr() % HUGE_PAGE, size)


@contextlib.contextmanager
def near(cpus: Collection[int]) -> Iterator[None]:
    """Keeps this thread on these CPUs, if it may use any of them.

    Linux takes a page from the NUMA node of the CPU that touches it first. Unlike a memory policy, this
    needs no privilege in a container.
    """
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed.intersection(cpus) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def release(memory: Tensor) -> None:
    """Gives back the whole pages of a part of `host_memory` that reaches to its end. They read as zeros."""
    whole_pages = memory[-memory.data_ptr() % mmap.PAGESIZE :]
    if len(whole_pages):
        _check(_libc.madvise(whole_pages.data_ptr(), len(whole_pages), mmap.MADV_DONTNEED))


def pinned_pieces(start: int, stop: int, unit: int = 1) -> Iterator[slice]:
    """Cuts a range of bytes where one pinned range ends. Each of those is whole pages and whole `unit`s."""
    step = math.lcm(unit, mmap.PAGESIZE)
    piece = max(_PIECE // step, 1) * step
    for first in range(start - start % piece, stop, piece):
        yield slice(max(first, start), min(first + piece, stop))


class HostBacking:
    """Owns a range of this process's addresses. As on a GPU, touching an unmapped chunk faults."""

    def __init__(self, size: int, chunk: int) -> None:
        self.memory = host_memory(size)
        self.chunk = chunk
        self.unmap(0, size)

    def map(self, offset: int) -> None:
        _check(_libc.mprotect(self.memory.data_ptr() + offset, self.chunk, mmap.PROT_READ | mmap.PROT_WRITE))

    def unmap(self, start: int, stop: int) -> None:
        address = self.memory.data_ptr() + start
        _check(_libc.madvise(address, stop - start, mmap.MADV_DONTNEED))
        _check(_libc.mprotect(address, stop - start, _PROT_NONE))

    def free(self) -> None:
        """Does nothing, since the addresses are released with the last tensor that views them."""


def _check(result: int) -> None:
    if result != 0:
        code = ctypes.get_errno()
        if code == errno.ENOMEM:
            raise OutOfMemory("the kernel refused to commit more host memory")
        raise OSError(code, os.strerror(code))
