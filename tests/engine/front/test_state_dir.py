"""The engine's state folder, on a disk that is or was full."""

import errno
import os
from unittest import mock

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front.state_dir import StateDir, kernel_cache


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


def test_kernels_are_kept_in_the_users_cache_or_where_the_variable_says(tmp_path, monkeypatch):
    monkeypatch.delenv("HOTSEAT_KERNEL_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert kernel_cache(tmp_path / "state") == tmp_path / "hotseat/kernels"
    monkeypatch.setenv("HOTSEAT_KERNEL_CACHE", str(tmp_path / "volume"))
    assert kernel_cache(tmp_path / "state") == tmp_path / "volume"


@pytest.mark.parametrize(
    ("folder", "free", "flags"), [("file/x", 2**30, 0), ("x", 1, 0), ("x", 2**30, os.ST_NOEXEC)]
)
def test_a_kernel_cache_that_would_fail_triton_gives_way_to_the_state_folder(
    folder, free, flags, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTSEAT_KERNEL_CACHE", str(tmp_path / folder))
    monkeypatch.setattr("os.statvfs", lambda _: mock.Mock(f_bavail=free, f_frsize=512, f_flag=flags))
    assert kernel_cache(tmp_path / "state") == tmp_path / "state/kernels"
