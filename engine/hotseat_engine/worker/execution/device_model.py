"""What any model has on a device: its arena, and the image that refills its weights."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.memory.arena import Arena, OutOfMemory
from hotseat_engine.memory.image import Image
from hotseat_engine.memory.transfers import Stopwatch
from hotseat_engine.models.collectives import Collectives
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.worker.execution.copy_rate import CopyRate
from hotseat_kernels.checks.trials import Check, Trials
from hotseat_kernels.reference.kernels import REFERENCE

# A wake copies this many of the arena's chunks to a GPU at a time, which makes about 25 transfers.
_RUN_CHUNKS = 4
# On the CPU, a refill reports its progress after this many bytes. No chunk of an arena is larger.
_HOST_RUN = 2**28


class Network(Protocol):
    """One rank's layers, as views of the arena."""

    spec: ModelSpec
    collectives: Collectives
    image_size: int

    def checks(self, trials: Trials, max_model_len: int) -> Iterator[Check]: ...


class DeviceModel(ABC):
    """A network, with the arena that holds its weights and the image that refills them.

    It starts on the reference kernels, and a device's warm-up sets those that pass its checks. From `resize`,
    a wake goes on to `memory/arena.py` and `memory/image.py`. The steps are in its two subclasses: `model.py`
    generates, and `pooling.py` pools.
    """

    def __init__(
        self,
        network: Network,
        arena: Arena,
        image: Image,
        weights: int,
        synchronize: Callable[[], None],
        progress: Callable[[], None],
    ) -> None:
        self.network = network
        self.arena = arena
        # The bytes before the first block: the weight image, and then the adapters' slots.
        self.weights = weights
        self.kernels = REFERENCE
        self.image = image
        self.copy_rate = CopyRate(network.image_size)
        # The bytes copied since the load: `weights`, `adapters`, and KV by the kind of copy.
        self.copied: Counter[str] = Counter()
        self._taken_copies: dict[str, int] = {}
        self._synchronize = synchronize
        self._progress = progress

    @abstractmethod
    def probe(self) -> Tensor:
        """Runs a small step that is always the same, and returns its numbers."""

    def use_kernels(self) -> None:
        """Runs a small step through each of its kernels, so that one which cannot run fails now."""
        self.probe()

    def resize(self, size: int) -> None:
        """Maps or unmaps the arena to `size`, and refills missing weights. `OutOfMemory` changes nothing."""
        kept = self.arena.size
        try:
            if kept < min(size, self.network.image_size):
                self._refill(size)
            else:
                self.arena.resize(size)
        except OutOfMemory:
            self.arena.resize(kept)
            raise

    def checksum(self) -> int:
        return int(self.arena.memory[: self.network.image_size].view(torch.int64).sum())

    def take_copies(self) -> dict[str, int]:
        """Returns what `copied` has gained since the last call."""
        before, self._taken_copies = self._taken_copies, dict(self.copied)
        return {kind: size - before.get(kind, 0) for kind, size in self.copied.items() - before.items()}

    def close(self) -> None:
        self.arena.close()

    def _refill(self, size: int) -> None:
        """Grows the arena, and copies the missing weights. On a GPU, mapping overlaps the copies before."""
        stopwatch, start = Stopwatch(self.arena.memory), self.arena.size
        stop = min(size, self.network.image_size)
        stride = _RUN_CHUNKS * self.arena.chunk if self.image.asynchronous else _HOST_RUN
        weights_end = min(stop + -stop % self.arena.chunk, size)
        try:
            for offset in range(start, stop, stride):
                self.arena.resize(min(offset + stride, weights_end))
                self.image.copy(self.arena.memory, offset, min(offset + stride, stop))
                self._progress()
            stopwatch.stop()
            self.arena.resize(size)
        finally:
            self._synchronize()
        self.copy_rate.note(stop - start, stopwatch.seconds)
        self.copied["weights"] += stop - start
