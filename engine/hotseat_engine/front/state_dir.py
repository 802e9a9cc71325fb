"""The engine's state folder: the locks that its workers inherit, and the files for weight images."""

import fcntl
import logging
import os
import tempfile
from pathlib import Path

from hotseat_engine.errors import Unservable
from hotseat_shared.stored import OtherFormat, open_state_folder

log = logging.getLogger(__name__)

FORMAT = 1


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

    def outlast_predecessors(self) -> int:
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
