"""The CUDA arena, through the real bindings, against the stand-in driver."""

import ctypes
import random
import resource
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hotseat_engine.errors import Unservable
from hotseat_engine.memory import cuda
from hotseat_engine.memory.arena import Arena, OutOfMemory
from hotseat_engine.memory.host import host_memory
from hotseat_engine.memory.image_file import ImageFile
from tests.standins import libcuda
from tests.standins.cuda_process import exit_code, in_cuda_process

CHUNK = 2**22


def open_arena(chunk=CHUNK):
    cuda.enter_context(1)
    view = cuda._view
    with mock.patch.object(cuda, "_view", lambda address, size, _: view(address, size, torch.device("cpu"))):
        return Arena(cuda.CudaBacking(8 * chunk, chunk, SimpleNamespace(index=1))), libcuda.Driver()


@in_cuda_process
def test_the_driver_holds_exactly_the_arenas_size_through_any_resizes():
    arena, driver = open_arena()
    draw = random.Random(0)
    for _ in range(40):
        kept, size = arena.size, draw.randint(0, 8) * CHUNK
        arena.memory[:kept:CHUNK] = 7
        driver.busy = 1
        arena.resize(size)
        assert driver.used == size
        assert arena.memory[:size:CHUNK].tolist() == [7 if at < kept else 255 for at in range(0, size, CHUNK)]
    arena.close()
    assert driver.used == driver.reserved == driver.refusals == 0


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
@in_cuda_process
def test_running_out_of_memory_at_any_call_rolls_back_and_leaks_nothing(call):
    arena, driver = open_arena()
    arena.resize(2 * CHUNK)
    driver.fail(call, libcuda.OUT_OF_MEMORY, after=3)
    with pytest.raises(OutOfMemory, match=call):
        arena.resize(8 * CHUNK)
    assert arena.size == driver.used == 2 * CHUNK
    arena.resize(8 * CHUNK)
    assert (driver.used, driver.refusals) == (8 * CHUNK, 0)


@in_cuda_process
def test_a_sticky_error_is_named_and_not_taken_for_a_lack_of_memory():
    arena, driver = open_arena()
    arena.resize(CHUNK)
    driver.fail("cuCtxSynchronize", libcuda.LAUNCH_FAILED)
    with pytest.raises(cuda.DriverError, match="CUDA_ERROR_LAUNCH_FAILED"):
        arena.resize(0)
    assert arena.size == driver.used == CHUNK


@in_cuda_process
def test_a_gpu_that_cannot_map_our_chunks_is_refused():
    with pytest.raises(Unservable, match="units of 2Mi"):
        open_arena(chunk=2**20)
    libcuda.Driver().has_vmm = 0
    with pytest.raises(Unservable, match="no virtual memory management"):
        open_arena()


@in_cuda_process
def test_pinned_memory_has_the_exact_size_and_a_refusal_names_the_way_out():
    _, driver = open_arena()
    pinned = cuda.Pinned(host_memory(5_000_192), "weights", "set sleepLevel", lambda: None)
    assert driver.pinned == len(pinned.memory) == 5_000_192
    pinned.close()
    assert driver.pinned == 0
    driver.fail("cuMemHostRegister", libcuda.OUT_OF_MEMORY)
    with pytest.raises(Unservable, match="sleepLevel"):
        cuda.Pinned(host_memory(4096), "weights", "set sleepLevel", lambda: None)


@in_cuda_process
def test_a_large_pool_is_pinned_in_pieces_of_whole_blocks_and_a_refusal_of_one_undoes_all():
    _, driver = open_arena()
    # Three layers of one head of 24. It divides neither a page nor 1Gi.
    block, progress = 3 * 2 * 16 * 24 * 2, mock.Mock()
    blocks = 5 * 2**30 // 2 // block
    pool = cuda.Pinned(host_memory(blocks * block), "KV", "lower it", progress, unit=block)
    assert (driver.pinned, progress.call_count, driver.refusals) == (blocks * block, 3, 0)
    assert not driver.is_pinned(pool.memory)
    rows = pool.memory.view(blocks, block)
    for edge in (2**30 // block, 2**31 // block):
        assert all(map(driver.is_pinned, rows[edge - 40 : edge + 40]))
    pool.close()
    assert driver.pinned == 0
    driver.fail("cuMemHostRegister", libcuda.OUT_OF_MEMORY, after=2)
    with pytest.raises(Unservable, match="lower it"):
        cuda.Pinned(host_memory(blocks * block), "KV", "lower it", progress, unit=block)
    assert driver.pinned == 0


@in_cuda_process
def test_an_image_in_memory_can_be_pinned_where_it_lies_and_one_on_disk_cannot():
    _, driver = open_arena()
    in_memory, on_disk = ImageFile(None, 8192, in_memory=True), ImageFile(None, 8192)
    for file in (in_memory, on_disk):
        file.write([])
    assert driver.is_pinned(cuda.Pinned(in_memory.mapped(), "weights", "", lambda: None).memory)
    with pytest.raises(Unservable, match="CUDA_ERROR_INVALID_VALUE"):
        cuda.Pinned(on_disk.mapped(), "weights", "", lambda: None)


@in_cuda_process
def test_the_stand_in_shows_a_kernels_fault_at_the_next_wait_and_then_in_every_call():
    arena, driver = open_arena()
    driver.pending = libcuda.ILLEGAL_ADDRESS
    arena.resize(CHUNK)
    for size in (0, 2 * CHUNK):
        with pytest.raises(cuda.DriverError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            arena.resize(size)


@in_cuda_process
def test_the_stand_in_refuses_what_the_driver_documents_as_wrong():
    arena, driver = open_arena()
    arena.resize(CHUNK)
    address, calls = arena.memory.data_ptr(), cuda.driver
    assert calls.cuMemUnmap(address, CHUNK // 2)[0] != 0
    assert calls.cuMemAddressFree(address, 8 * CHUNK)[0] != 0
    driver.busy = 1
    assert calls.cuMemUnmap(address, CHUNK)[0] != 0
    with pytest.raises(cuda.DriverError, match="cuMemMap"):
        arena._backing.map(0)
    assert (driver.refusals, driver.used) == (4, CHUNK)


def read_after_a_shrink(offset):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    arena, _ = open_arena()
    arena.resize(2 * CHUNK)
    arena.resize(CHUNK)
    ctypes.string_at(arena.memory.data_ptr() + offset, 1)


def test_an_access_to_a_released_chunk_faults():
    assert exit_code(read_after_a_shrink, offset=CHUNK - 1) == 0
    assert exit_code(read_after_a_shrink, offset=CHUNK) == -signal.SIGSEGV
