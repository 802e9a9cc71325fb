"""The engine's state folder, on a disk that is or was full."""

import errno
import os
from unittest import mock

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front.state_dir import StateDir


def test_a_full_disk_leaves_no_format_file_and_the_next_start_writes_it(tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("os.fsync", side_effect=full), pytest.raises(Unservable, match="No space left"):
        StateDir(tmp_path)
    assert list(tmp_path.iterdir()) == []
    StateDir(tmp_path)
    assert (tmp_path / "format").read_text() == "1\n"


@pytest.mark.parametrize("left", ["", "\n", "\0\0"])
def test_a_format_file_that_was_left_blank_is_written_again(left, tmp_path):
    (tmp_path / "format").write_text(left)
    StateDir(tmp_path)
    assert (tmp_path / "format").read_text() == "1\n"


def test_a_folder_of_a_later_version_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(Unservable, match="has format 2"):
        StateDir(tmp_path)
    assert (tmp_path / "format").read_text() == "2\n"
