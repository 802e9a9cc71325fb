"""The weight image in a file."""

import errno
import itertools
import os
import tempfile
import threading
from contextlib import closing
from unittest import mock

import pytest
import torch

from hotseat_engine.errors import Unservable
from hotseat_engine.memory.host import HUGE_PAGE
from hotseat_engine.memory.image import FileImage, MappedImage, StreamedImage
from hotseat_engine.memory.image_file import ImageFile

DATA = (torch.arange(1000) % 251).to(torch.uint8)
PARTS = [(600, DATA[600:]), (0, DATA[:600])]


@pytest.fixture
def descriptor():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


@pytest.fixture
def file(descriptor):
    with closing(ImageFile(descriptor, len(DATA))) as file:
        yield file


def test_an_image_is_whole_only_once_its_last_part_is_written(file):
    def parts():
        for part in PARTS:
            yield part
            assert not file.whole

    for _ in range(2):
        file.write(parts())
        assert file.whole
        assert torch.equal(file.mapped(), DATA)


def test_an_image_that_ends_in_a_gap_is_whole_too(file):
    file.write(PARTS[1:])
    assert (file.whole, file.mapped()[600:].count_nonzero()) == (True, 0)


def test_nothing_of_an_earlier_image_shows_in_the_gaps(file):
    file.write(PARTS)
    file.write(PARTS[:1])
    assert file.mapped()[:600].count_nonzero() == 0


@pytest.mark.parametrize(("in_memory", "reason"), [(False, "ImageNotWritten"), (True, "HostMemory")])
def test_a_disk_or_memory_that_fills_up_gives_a_clear_error_and_gets_its_room_back(
    in_memory, reason, descriptor
):
    write = os.pwrite

    def small_disk(descriptor, data, offset):
        if offset >= 800:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:100], offset)

    with (
        closing(ImageFile(descriptor, len(DATA), in_memory=in_memory)) as file,
        mock.patch("os.pwrite", small_disk),
        pytest.raises(Unservable, match="No space left on device") as caught,
    ):
        file.write(PARTS)
    assert (caught.value.problem.reason, os.fstat(descriptor).st_size) == (reason, 0)


@pytest.mark.parametrize(("start", "stop"), [(0, 1000), (130, 901), (64, 128), (5, 6)])
def test_streaming_fills_the_asked_bytes_and_no_others(start, stop, file):
    memory, expected = torch.zeros_like(DATA), torch.zeros_like(DATA)
    expected[start:stop] = DATA[start:stop]
    file.write(PARTS)
    StreamedImage(file, torch.empty(128, dtype=torch.uint8), lambda: None).copy(memory, start, stop)
    assert torch.equal(memory, expected)


def test_streaming_a_file_that_was_cut_short_fails(file, descriptor):
    file.write(PARTS)
    os.ftruncate(descriptor, 500)
    image = StreamedImage(file, torch.empty(128, dtype=torch.uint8), lambda: None)
    with pytest.raises(OSError, match="cut short"):
        image.copy(torch.zeros_like(DATA), 0, len(DATA))


def test_a_file_is_read_on_several_threads_at_once():
    data = DATA.repeat(3 * HUGE_PAGE // len(DATA) + 1)
    memory, read, all_four = torch.zeros_like(data), os.preadv, threading.Barrier(4, timeout=60)

    def read_together(*arguments):
        all_four.wait()
        return read(*arguments)

    with closing(ImageFile(None, len(data))) as file, mock.patch("os.preadv", read_together):
        file.write([(0, data)])
        FileImage(file).copy(memory, 7, len(data))
    assert torch.equal(memory[7:], data[7:])
    assert memory[:7].count_nonzero() == 0


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 5_000_000), (HUGE_PAGE, 2 * HUGE_PAGE), (HUGE_PAGE, HUGE_PAGE + 9)]
)
def test_parts_of_any_size_and_order_make_an_image_whose_mapping_fills_the_asked_bytes(start, stop):
    data, cuts = DATA.repeat(5000), [0, 77, HUGE_PAGE - 1, HUGE_PAGE, 4_999_000, 5_000_000]
    parts = [(first, data[first:end]) for first, end in itertools.pairwise(cuts)]
    memory, expected = torch.zeros_like(data), torch.zeros_like(data)
    expected[start:stop] = data[start:stop]
    with closing(ImageFile(None, len(data))) as file:
        file.write(parts[1::2] + parts[::2])
        MappedImage(file).copy(memory, start, stop)
    assert torch.equal(memory, expected)
