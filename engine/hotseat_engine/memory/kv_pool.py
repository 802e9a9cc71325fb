"""The pinned host memory that a GPU's KV blocks are offloaded to."""

import logging
import mmap
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from hotseat_engine.contract import Problem
from hotseat_engine.errors import Unservable
from hotseat_engine.memory.cuda import Pinned
from hotseat_engine.memory.host import host_memory, near, release
from hotseat_shared.sizes import format_size

log = logging.getLogger(__name__)

_THREADS = 4
_RUN = 2**28
# A pool that cannot be pinned is halved until it can, or until it would be this many times too small.
_SHARES = (1, 2, 4, 8)


class KvPool:
    """Owns the pool's memory, and the threads that fault it in.

    Most of pinning is the kernel's zeroing of new pages. That needs no CUDA context, so it begins in the
    constructor, and runs while the worker opens its GPU and pins the weights.
    """

    def __init__(self, size: int, block_bytes: int, cpus: Collection[int]) -> None:
        self._memory = host_memory(size)
        self._block_bytes = block_bytes
        self._pinned: Pinned | None = None
        threads = ThreadPoolExecutor(_THREADS, "hotseat-kv-pool")
        self._touched = [
            threads.submit(_touch, self._memory[first : first + _RUN], cpus) for first in range(0, size, _RUN)
        ]
        threads.shutdown(wait=False)

    def pin(self, progress: Callable[[], None]) -> tuple[Tensor, Problem | None]:
        """Returns as much of the pool as could be pinned, and why that is not all of it, if it is not."""
        if not len(self._memory):
            return self._memory, None
        for run in self._touched:
            run.result()
            progress()
        block, refusal = self._block_bytes, None
        for share in _SHARES:
            part = self._memory[: len(self._memory) // share // block * block]
            release(self._memory[len(part) :])
            try:
                self._pinned = Pinned(part, "KV", "lower --kv-offloading-size", progress, unit=block)
                break
            except Unservable as error:
                refusal = refusal or error.problem
        else:
            part = self._memory[:0]
            release(self._memory)
        if refusal is None:
            return part, None
        message = f"serving with {format_size(len(part))} for paused requests' KV, since it {refusal.message}"
        log.warning("%s", message)
        return part, Problem(refusal.reason, message)

    def close(self) -> None:
        if self._pinned is not None:
            self._pinned.close()


def _touch(memory: Tensor, cpus: Collection[int]) -> None:
    with near(cpus):
        memory.numpy()[:: mmap.PAGESIZE] = 0
