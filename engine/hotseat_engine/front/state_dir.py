"""The engine's folders: one for its locks and its weight images, and one for compiled kernels."""

import contextlib
import fcntl
import logging
import os
import tempfile
from pathlib import Path

from hotseat_engine.errors import Unservable
from hotseat_shared.stored import OtherFormat, open_state_folder

log = logging.getLogger(__name__)

FORMAT = 1
# A model's compiled kernels take far less than this.
_KERNEL_BYTES = 256 * 2**20


class StateDir:
    """The folder that `--state-dir` names. Making one creates the folder, and checks its format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            open_state_folder(path, FORMAT)
        except OSError as error:
            raise self.unusable(error) from error
        except OtherFormat as error:
            raise Unservable("StateDirUnusable", str(error)) from error

    def wait_for_earlier_engine(self) -> int:
        """Waits until an earlier front of this replica and all its workers are gone.

        Returns the lock, for workers to inherit: the kernel frees it only when its last holder ends.
        """
        lock = os.open(self.path / "workers.lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("waiting for an earlier engine in %s to end", self.path)
            fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def unnamed_file(self) -> int:
        """Opens a file without a name, which the kernel deletes however the engine ends."""
        with tempfile.TemporaryFile(dir=self.path) as file:
            return os.dup(file.fileno())

    def unusable(self, error: OSError) -> Unservable:
        message = f"cannot use state folder {self.path}: {error}. Name another with --state-dir."
        return Unservable("StateDirUnusable", message)


def kernel_cache(state_dir: Path) -> Path:
    """The folder for compiled kernels. Engines share it, and so it outlives each of them.

    Triton fails where it cannot write a library and load it. If the shared folder is read-only, `noexec` or
    full, one in the state folder therefore stands in for it.
    """
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    shared = Path(os.environ.get("HOTSEAT_KERNEL_CACHE") or f"{cache_home}/hotseat/kernels").absolute()
    with contextlib.suppress(OSError):
        shared.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(shared)
        has_room = disk.f_bavail * disk.f_frsize >= _KERNEL_BYTES
        if has_room and not disk.f_flag & os.ST_NOEXEC and os.access(shared, os.W_OK):
            return shared
    log.info("keeping compiled kernels in %s, since %s is read-only, noexec or full", state_dir, shared)
    return state_dir.absolute() / "kernels"
