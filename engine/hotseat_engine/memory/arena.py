"""A reserved address range whose mapped prefix grows and shrinks, so that its tensors outlive sleep."""

from typing import Protocol

from torch import Tensor


class OutOfMemory(Exception):
    """The device had no memory for a larger arena. The arena keeps the size that it had."""


class Backing(Protocol):
    """An address range on one device. Offsets are multiples of `chunk`."""

    # The whole range, as uint8. Touching a part that is not mapped faults.
    memory: Tensor
    chunk: int

    def map(self, offset: int) -> None:
        """Backs one chunk, or raises and leaves it as it was. Its contents are arbitrary."""

    def unmap(self, start: int, stop: int) -> None:
        """Waits for the device's work, and gives these chunks back."""

    def free(self) -> None:
        """Releases the address range. No part of it may still be mapped."""


class Arena:
    """Owns a model's device memory: first its weights, and then its KV blocks.

    The first `size` bytes of `memory` are mapped. The addresses never change, so tensors and CUDA graphs stay
    valid through a sleep. Read `HostBacking` or `CudaBacking` next.
    """

    def __init__(self, backing: Backing) -> None:
        self._backing = backing
        self.memory = backing.memory
        self.chunk = backing.chunk
        self.size = 0

    def resize(self, size: int) -> None:
        """Maps or unmaps chunks at the end. On `OutOfMemory`, the size stays as it was."""
        chunk, before = self.chunk, self.size
        if size % chunk or not 0 <= size <= len(self.memory):
            raise ValueError(f"{size} bytes are not whole chunks of {chunk} within {len(self.memory)}")
        try:
            while self.size < size:
                self._backing.map(self.size)
                self.size += chunk
        except OutOfMemory:
            self._shrink(before)
            raise
        self._shrink(size)

    def close(self) -> None:
        self._shrink(0)
        self._backing.free()

    def _shrink(self, size: int) -> None:
        if size < self.size:
            self._backing.unmap(size, self.size)
            self.size = size
