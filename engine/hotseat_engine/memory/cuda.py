"""The arena's back end on a GPU, and pinned host memory: every call to the CUDA driver is here."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from hotseat_engine.errors import Unservable
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.memory.host import pinned_pieces
from hotseat_shared.sizes import format_size


class DriverError(RuntimeError):
    """A driver call failed, for a reason other than a lack of memory."""


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory(f"{function.__name__} failed: {status.name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


def enter_context(index: int) -> None:
    """Makes a GPU's primary context, which is torch's too, current on this thread."""
    _call(driver.cuInit, 0)
    device = _call(driver.cuDeviceGet, index)
    supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    if not _call(driver.cuDeviceGetAttribute, supported, device):
        raise Unservable(
            "UnsupportedGPU",
            f"cuda:{index} has no virtual memory management, which sleep needs. "
            "A vGPU has it only with unified memory enabled.",
        )
    _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, device))


class CudaBacking:
    """Owns a reserved range of a GPU's addresses, and backs each chunk with an allocation of its own."""

    def __init__(self, size: int, chunk: int, device: torch.device) -> None:
        self.chunk = chunk
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = _call(driver.cuMemGetAllocationGranularity, self._properties, least)
        if chunk % granularity:
            raise Unservable(
                "UnsupportedGPU",
                f"{device} maps memory in units of {format_size(granularity)}, "
                f"which do not divide this model's chunks of {format_size(chunk)}",
            )
        self._address = int(_call(driver.cuMemAddressReserve, size, granularity, 0, 0))
        self.memory = _view(self._address, size, device)

    def map(self, offset: int) -> None:
        address = self._address + offset
        handle = _call(driver.cuMemCreate, self.chunk, self._properties, 0)
        try:
            _call(driver.cuMemMap, address, self.chunk, 0, handle, 0)
        finally:
            # A mapping keeps its memory alive, so from here on an unmap alone frees it.
            _call(driver.cuMemRelease, handle)
        with ExitStack() as undo:
            undo.callback(_call, driver.cuMemUnmap, address, self.chunk)
            _call(driver.cuMemSetAccess, address, self.chunk, [self._access], 1)
            undo.pop_all()

    def unmap(self, start: int, stop: int) -> None:
        # An unmap is not promised to wait for the kernels that still use the range.
        _call(driver.cuCtxSynchronize)
        for offset in range(start, stop, self.chunk):
            _call(driver.cuMemUnmap, self._address + offset, self.chunk)

    def free(self) -> None:
        _call(driver.cuMemAddressFree, self._address, len(self.memory))


def _view(address: int, size: int, device: torch.device) -> Tensor:
    """A tensor over these addresses. It takes a private torch call: the public ones need a mapped pointer."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


class Pinned:
    """Keeps host memory page-locked, at its exact size. torch's allocator would round up to a power of two.

    The memory is anonymous, or a shared mapping of a file in memory. Linux refuses to pin a file on disk.
    It is pinned in the ranges that `pinned_pieces` gives for `unit`, and CUDA refuses a copy that spans two
    of them. `purpose` and `remedy` go into the error if the memory cannot be pinned.
    """

    def __init__(
        self, memory: Tensor, purpose: str, remedy: str, progress: Callable[[], None], unit: int = 1
    ) -> None:
        self.memory, size = memory, len(memory)
        self._addresses: list[int] = []
        try:
            for piece in pinned_pieces(0, size, unit):
                address = self.memory[piece].data_ptr()
                _call(driver.cuMemHostRegister, address, piece.stop - piece.start, 0)
                self._addresses.append(address)
                progress()
        except (OutOfMemory, DriverError) as error:
            self.close()
            raise Unservable(
                "HostMemory",
                f"cannot pin {format_size(size)} of host memory for {purpose} ({error}). "
                f"Give the engine more memory, or {remedy}.",
                transient=True,
            ) from error

    def close(self) -> None:
        while self._addresses:
            _call(driver.cuMemHostUnregister, self._addresses.pop())
