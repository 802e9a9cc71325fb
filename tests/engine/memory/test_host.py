"""The arena on the CPU."""

import ctypes
import resource
import signal

import pytest

from hotseat_engine.memory.arena import Arena, OutOfMemory
from hotseat_engine.memory.host import HostBacking
from hotseat_engine.selftest.gauges import anonymous_memory
from tests.standins.cuda_process import exit_code, in_cuda_process

CHUNK = 2**21


def test_a_view_outlives_a_shrink_and_the_kept_prefix_keeps_its_bytes():
    arena = Arena(HostBacking(8 * CHUNK, CHUNK))
    view = arena.memory[CHUNK - 2 : CHUNK + 2]
    arena.resize(2 * CHUNK)
    view.fill_(7)
    arena.resize(CHUNK)
    arena.resize(8 * CHUNK)
    assert view.tolist() == [7, 7, 0, 0]


def test_a_shrink_returns_its_pages_to_the_kernel():
    arena = Arena(HostBacking(32 * CHUNK, CHUNK))
    arena.resize(32 * CHUNK)
    arena.memory.fill_(1)
    full = anonymous_memory()
    arena.resize(2 * CHUNK)
    assert full - anonymous_memory() >= 29 * CHUNK


@pytest.mark.parametrize("size", [CHUNK + 1, 5 * CHUNK, -CHUNK])
def test_a_size_that_is_not_whole_reserved_chunks_is_refused(size):
    with pytest.raises(ValueError, match="whole chunks"):
        Arena(HostBacking(4 * CHUNK, CHUNK)).resize(size)


def read_after_a_shrink(offset):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    arena = Arena(HostBacking(4 * CHUNK, CHUNK))
    arena.resize(2 * CHUNK)
    arena.resize(CHUNK)
    ctypes.string_at(arena.memory.data_ptr() + offset, 1)


@pytest.mark.parametrize(
    ("offset", "code"), [(CHUNK - 1, 0), (CHUNK, -signal.SIGSEGV), (3 * CHUNK, -signal.SIGSEGV)]
)
def test_an_access_past_the_mapped_prefix_faults(offset, code):
    assert exit_code(read_after_a_shrink, offset=offset) == code


@in_cuda_process
def test_growth_that_the_kernel_refuses_is_rolled_back():
    arena = Arena(HostBacking(2**36, CHUNK))
    arena.resize(CHUNK)
    resource.setrlimit(resource.RLIMIT_DATA, (2**33, resource.RLIM_INFINITY))
    with pytest.raises(OutOfMemory):
        arena.resize(2**36)
    assert arena.size == CHUNK
