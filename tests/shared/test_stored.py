import contextlib
import resource

import pytest

from hotseat_shared.stored import OtherFormat, open_state_folder, write_whole


@contextlib.contextmanager
def room_for(size):
    """The kernel refuses to let a file grow past this size, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_halfway_leaves_the_old_file_and_no_other(tmp_path):
    file = tmp_path / "record"
    write_whole(file, "old")
    with pytest.raises(OSError, match="record"), room_for(5):
        write_whole(file, "a longer record")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("record", "old")]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "record")
    write_whole(tmp_path / "link", b"new")
    assert (tmp_path / "record").read_text() == "new"


def test_a_first_start_on_a_full_disk_does_not_spoil_the_state_folder(tmp_path):
    with pytest.raises(OSError), room_for(0):
        open_state_folder(tmp_path, 1)
    assert not list(tmp_path.iterdir())
    open_state_folder(tmp_path, 1)
    assert (tmp_path / "format").read_text() == "1\n"


@pytest.mark.parametrize("blank", [b"", b"\n", b"\0\0"])
def test_a_state_folder_with_a_blank_format_file_opens(tmp_path, blank):
    (tmp_path / "format").write_bytes(blank)
    open_state_folder(tmp_path, 1)
    assert (tmp_path / "format").read_text() == "1\n"


@pytest.mark.parametrize("other", [b"2\n", b"\xff"])
def test_a_state_folder_of_another_format_is_refused_and_left_alone(tmp_path, other):
    (tmp_path / "format").write_bytes(other)
    with pytest.raises(OtherFormat, match="this version reads 1"):
        open_state_folder(tmp_path, 1)
    assert (tmp_path / "format").read_bytes() == other
