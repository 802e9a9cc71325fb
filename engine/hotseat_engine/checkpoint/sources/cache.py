"""The model cache, which is Hugging Face's: who uses each snapshot in it, and its trimming.

A process that uses a snapshot has a shared lock on a file beside it. The lock ends with the process, however
that ends, and the file's time says when the snapshot was last used.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

from hotseat_engine.errors import Unservable
from hotseat_shared.sizes import format_size, parse_size
from hotseat_shared.stored import write_whole

log = logging.getLogger(__name__)

# Without it nothing is trimmed, since a cache outside a cluster is the user's own.
SIZE_VARIABLE = "HOTSEAT_MODEL_CACHE_SIZE"
_STAMP_SECONDS = 5.0
# This share of the size stays free on the volume, for compiled kernels and small files.
_RESERVE = 0.02
# This is enough for a model's config and tokenizer.
_SMALL_FILES = 64 * 2**20
_kept: list["Hold"] = []


def root() -> Path:
    return Path(constants.HF_HUB_CACHE)


class Hold:
    """Keeps a snapshot, `CACHE/models--NAME/snapshots/REVISION`, from being trimmed while this object lives.

    The snapshot need not exist yet. In a cache that cannot be written or locked, it does what it can.
    """

    def __init__(self, snapshot: Path) -> None:
        self.snapshot = snapshot
        self._file = _use_file(snapshot)
        with contextlib.suppress(OSError):
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.touch()
            descriptor = os.open(self._file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def keep(self) -> None:
        """Holds the snapshot until the process ends, since any new worker may read its weights again."""
        _kept.append(self)
        if os.environ.get(SIZE_VARIABLE):
            threading.Thread(target=self._stamp, name="cache-stamp", daemon=True).start()

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Surrounds a download. Snapshots share blobs, so none of that model's is removed meanwhile."""
        with contextlib.ExitStack() as stack:
            # A cache that is read-only may have all the files.
            with contextlib.suppress(OSError):
                stack.enter_context(_locked(lock_folder(self.snapshot) / "filling", fcntl.LOCK_SH))
            yield

    def make_room(self, size: int) -> None:
        """Trims the cache, so that this snapshot can grow to `size`. If too much is in use, it only warns."""
        if (limit := _limit()) is None:
            return
        try:
            # Another download that starts now then counts what this one has yet to write.
            self._file.write_text(str(size))
        except OSError:
            # The volume may have no room even for that.
            _trim(limit, unrecorded=size)
        else:
            _trim(limit)

    def make_room_for_small_files(self) -> None:
        """Trims a volume that is full, since a download's size is not known before its config is there."""
        with contextlib.suppress(OSError):
            if (limit := _limit()) and shutil.disk_usage(root()).free < _SMALL_FILES:
                _trim(limit, unrecorded=_SMALL_FILES)

    def record_as(self, ref: str) -> None:
        """Notes the name under which the snapshot is found when its source cannot be reached."""
        with contextlib.suppress(OSError):
            file = self.snapshot.parents[1] / "refs" / ref
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, self.snapshot.name)

    def _stamp(self) -> None:
        while True:
            time.sleep(_STAMP_SECONDS)
            with contextlib.suppress(OSError):
                os.utime(self._file)


def lock_folder(snapshot: Path) -> Path:
    return snapshot.parents[2] / ".locks" / snapshot.parents[1].name


def _use_file(snapshot: Path) -> Path:
    return lock_folder(snapshot) / f"{snapshot.name}.use"


@contextlib.contextmanager
def _locked(file: Path, operation: int) -> Iterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+") as stream:
        fcntl.flock(stream, operation)
        yield


def _limit() -> int | None:
    given = os.environ.get(SIZE_VARIABLE, "").strip()
    try:
        return parse_size(given) if given else None
    except ValueError as error:
        raise Unservable("InvalidArguments", f"{SIZE_VARIABLE}: {error}") from None


def _trim(limit: int, unrecorded: int = 0) -> None:
    """Removes the snapshots that nothing uses, the least recently used first, until the rest fit.

    `unrecorded` is the size of a download that no hold's file tells of.
    """
    try:
        with _locked(root() / ".locks" / "trimming", fcntl.LOCK_EX):
            excess = _excess(limit, unrecorded)
            for snapshot in sorted(root().glob("models--*/snapshots/*"), key=_last_used):
                if excess > 0 and _remove(snapshot):
                    excess = _excess(limit, unrecorded)
    except OSError as error:
        log.warning("cannot trim the model cache %s: %s", root(), error)
        return
    if excess > 0:
        log.warning(
            "the model cache lacks %s, and all that is left in it is in use. Enlarge it.", format_size(excess)
        )


def _excess(limit: int, unrecorded: int) -> int:
    """The bytes that must go, for the limit or for the volume, before all downloads under way can finish."""
    cache = scan_cache_dir(root())
    present = {
        (repo.repo_path.name, each.commit_hash): each.size_on_disk
        for repo in cache.repos
        for each in repo.revisions
    }
    coming = unrecorded + sum(
        max(_wanted(file) - present.get((file.parent.name, file.stem), 0), 0)
        for file in root().glob(".locks/*/*.use")
    )
    lacking = coming + int(limit * _RESERVE) - shutil.disk_usage(root()).free if coming else 0
    return max(cache.size_on_disk + coming - limit, lacking)


def _wanted(use_file: Path) -> int:
    """The size that a snapshot is meant to reach, or 0 if nothing holds it."""
    try:
        with _locked(use_file, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return 0
    except OSError:
        size = use_file.read_text()
        return int(size) if size.isdigit() else 0


def _last_used(snapshot: Path) -> float:
    """A snapshot of an earlier release has no such file, and goes by its download."""
    file = _use_file(snapshot)
    return (file if file.exists() else snapshot).stat().st_mtime


def _remove(snapshot: Path) -> bool:
    """Removes a snapshot and the blobs that no other shares, unless it is in use."""
    alone = fcntl.LOCK_EX | fcntl.LOCK_NB
    with (
        contextlib.suppress(BlockingIOError, PermissionError),
        _locked(lock_folder(snapshot) / "filling", alone),
        _locked(_use_file(snapshot), alone),
    ):
        # Only a scan under the locks knows which blobs are shared. Two models may have the same commit.
        cache, name = scan_cache_dir(root()), snapshot.parents[1].name
        repos = frozenset(repo for repo in cache.repos if repo.repo_path.name == name)
        if not repos:
            return False
        removal = replace(cache, repos=repos).delete_revisions(snapshot.name)
        removal.execute()
        _use_file(snapshot).write_text("")
        log.info(
            "removed %s from the model cache, to free %s", name, format_size(removal.expected_freed_size)
        )
        return True
    return False
