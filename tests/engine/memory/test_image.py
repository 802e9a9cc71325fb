"""The weight image in a file."""

import errno
import os
import tempfile
from unittest import mock

import pytest
import torch

from hotseat_engine.errors import Unservable
from hotseat_engine.memory.image import StreamedImage, image_file, mapped

DATA = (torch.arange(1000) % 251).to(torch.uint8)
PARTS = [(600, DATA[600:]), (0, DATA[:600])]


@pytest.fixture
def descriptor():
    with tempfile.TemporaryFile() as file:
        yield file.fileno()


def contents(descriptor, parts, *, written):
    memory = torch.zeros_like(DATA)
    with image_file(descriptor, len(DATA), parts, written=written) as file:
        mapped(file).copy(memory, 0, len(DATA))
    return memory


def test_a_written_image_is_reused_and_a_half_written_one_is_not(descriptor):
    os.write(descriptor, b"\xff" * len(DATA))
    assert contents(descriptor, PARTS[:1], written=False)[:600].count_nonzero() == 0
    assert torch.equal(contents(descriptor, PARTS, written=False), DATA)
    assert torch.equal(contents(descriptor, [], written=True), DATA)


def test_an_image_that_is_said_to_be_written_but_is_not_there_is_written(descriptor):
    assert torch.equal(contents(descriptor, PARTS, written=True), DATA)


def test_a_disk_that_fills_up_gives_a_clear_error_and_gets_its_room_back(descriptor):
    write = os.pwrite

    def small_disk(descriptor, data, offset):
        if offset >= 800:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:100], offset)

    with mock.patch("os.pwrite", small_disk), pytest.raises(Unservable, match="No space left on device"):
        image_file(descriptor, len(DATA), PARTS, written=False)
    assert os.fstat(descriptor).st_size == 0


@pytest.mark.parametrize(("start", "stop"), [(0, 1000), (130, 901), (64, 128), (5, 6)])
def test_streaming_fills_the_asked_bytes_and_no_others(start, stop):
    memory, expected = torch.zeros_like(DATA), torch.zeros_like(DATA)
    expected[start:stop] = DATA[start:stop]
    with image_file(None, len(DATA), PARTS, written=False) as file:
        StreamedImage(file, torch.empty(128, dtype=torch.uint8), lambda: None).copy(memory, start, stop)
    assert torch.equal(memory, expected)


def test_streaming_a_file_that_was_cut_short_fails(descriptor):
    with image_file(descriptor, len(DATA), PARTS, written=False) as file:
        os.ftruncate(descriptor, 500)
        image = StreamedImage(file, torch.empty(128, dtype=torch.uint8), lambda: None)
        with pytest.raises(OSError, match="cut short"):
            image.copy(torch.zeros_like(DATA), 0, len(DATA))
