"""The trimming of the model cache."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotseat_engine.checkpoint.sources import cache
from hotseat_engine.checkpoint.sources.cache import SIZE_VARIABLE, Hold
from hotseat_engine.checkpoint.sources.folder import Folder
from hotseat_engine.errors import Unservable
from tests.processes import wait_for

HOLD = "import fcntl, sys; fcntl.flock(file := open(sys.argv[1]), fcntl.LOCK_SH); print(flush=True); input()"


@pytest.fixture
def stored(model_cache, monkeypatch):
    """Adds a snapshot as huggingface_hub lays it out, with blobs of 1000 bytes. The cache holds four."""
    monkeypatch.setenv(SIZE_VARIABLE, "4k")

    def store(name, used, revision="c0ffee", blobs=("weights",)):
        snapshot = model_cache / f"models--org--{name}" / "snapshots" / revision
        for folder in (snapshot, snapshot.parents[1] / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        for blob in blobs:
            (snapshot.parents[1] / "blobs" / blob).write_bytes(bytes(1000))
            (snapshot / blob).symlink_to(f"../../blobs/{blob}")
        Hold(snapshot).record_as(f"ref-{revision}")
        os.utime(cache._use_file(snapshot), (used, used))
        return snapshot

    return store


def arriving(size, name="new"):
    hold = Hold(cache.root() / f"models--org--{name}" / "snapshots" / "1")
    hold.make_room(size)
    return hold


def left(*snapshots):
    return [snapshot.exists() for snapshot in snapshots]


def test_the_least_recently_used_snapshots_are_evicted_only_until_there_is_room(stored):
    snapshots = [stored(name, used) for name, used in zip("abcd", (3, 1, 4, 2), strict=True)]
    Folder(snapshots[1], "main")
    arriving(1500)
    assert left(*snapshots) == [False, True, True, False]


def test_nothing_is_trimmed_without_a_size(stored, monkeypatch):
    snapshot = stored("a", 1)
    monkeypatch.delenv(SIZE_VARIABLE)
    arriving(10**15)
    assert snapshot.exists()


def test_what_another_process_uses_stays_until_that_is_killed(stored, caplog):
    used, unused = stored("a", 1), stored("b", 2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", HOLD, cache._use_file(used)], **pipes) as engine:
        engine.stdout.readline()
        arriving(4000)
        assert left(used, unused) == [True, False] and "all that is left in it is in use" in caplog.text
        engine.kill()
    arriving(4000)
    assert not used.exists()


def test_an_old_revision_goes_from_under_a_new_one_that_keeps_their_shared_blobs(stored):
    old, new = stored("a", 1, "old", ["shared", "first"]), stored("a", 2, "new", ["shared", "second"])
    serving = Folder(new, "main")
    with serving.hold.filling():
        arriving(4000)
    assert old.exists()
    arriving(4000)
    assert {blob.name for blob in (new.parents[1] / "blobs").iterdir()} == {"shared", "second"}
    assert [ref.name for ref in (new.parents[1] / "refs").iterdir()] == ["ref-new"]


def test_a_download_that_is_under_way_counts(stored):
    snapshots = [stored("a", 1), stored("b", 2)]
    first = arriving(2000, "first")
    assert first and left(*snapshots) == [True, True]
    arriving(1000)
    assert left(*snapshots) == [False, True]


def test_a_volume_that_is_full_is_trimmed_below_the_size(stored, monkeypatch):
    snapshots = [stored("a", 1), stored("b", 2)]
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 * left(*snapshots).count(False))
    )
    arriving(500)
    assert left(*snapshots) == [False, True]


def test_a_volume_without_a_free_byte_is_trimmed_too(stored, monkeypatch):
    snapshots = [stored("a", 1), stored("b", 2)]
    write = Path.write_text

    def write_if_there_is_room(file, text):
        if text and all(left(*snapshots)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, text)

    monkeypatch.setattr(Path, "write_text", write_if_there_is_room)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 * left(*snapshots).count(False))
    )
    arriving(500)
    assert left(*snapshots) == [False, True]


@pytest.mark.parametrize(("free", "stays"), [(0, False), (2**30, True)])
def test_a_config_gets_room_only_on_a_volume_that_is_full(stored, monkeypatch, free, stays):
    monkeypatch.setenv(SIZE_VARIABLE, "1Gi")
    snapshots = [stored("a", 1), stored("b", 2)]
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=free if snapshots[0].exists() else 2**30)
    )
    Hold(cache.root() / "models--org--new" / "snapshots" / "1").make_room_for_small_files()
    assert left(*snapshots) == [stays, True]


def test_a_snapshot_with_no_record_of_use_is_evicted_by_its_age_and_other_folders_stay(stored, model_cache):
    released, later = stored("a", 1), stored("b", 2)
    shutil.rmtree(cache.lock_folder(released))
    os.utime(released, (1, 1))
    (kernels := model_cache / ".kernels").mkdir()
    (strange := model_cache / "models--by--hand" / "snapshots" / "file").parent.mkdir(parents=True)
    strange.touch()
    os.utime(strange, (0, 0))
    arriving(3000)
    assert left(released, later, kernels, strange) == [False, True, True, True]


def test_a_model_counts_as_used_for_as_long_as_it_is_served(stored, monkeypatch):
    monkeypatch.setattr(cache, "_STAMP_SECONDS", 0.01)
    hold = Hold(snapshot := stored("a", 1))
    os.utime(cache._use_file(snapshot), (1, 1))
    hold.keep()
    wait_for(lambda: cache._last_used(snapshot) > 1)


def test_a_size_that_cannot_be_read_is_named(stored, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "200GB")
    with pytest.raises(Unservable, match=f"{SIZE_VARIABLE}: '200GB' is not a size"):
        arriving(1)
