"""The engine's state folder: the locks that its workers inherit, and the files for weight images."""

import fcntl
import logging
import os
import tempfile
from pathlib import Path

from hotseat_engine.config.options import Options
from hotseat_engine.errors import Unservable
from hotseat_engine.front.grants.booking_files import BookingFile, BookingFiles
from hotseat_engine.front.prepare import Prepared

log = logging.getLogger(__name__)

FORMAT = 1


class StateDir:
    def __init__(self, path: Path) -> None:
        self._path = path
        marker = path / "format"
        try:
            path.mkdir(parents=True, exist_ok=True)
            written = marker.read_text().strip() if marker.exists() else ""
            if not written:
                marker.write_text(f"{FORMAT}\n")
        except OSError as error:
            raise self._unusable(error) from error
        if written not in ("", str(FORMAT)):
            message = f"state folder {path} has format {written}, and this version reads {FORMAT}"
            raise Unservable("StateDirUnusable", message)

    def outlast_predecessors(self) -> int:
        """Waits until an earlier front of this replica and all its workers are gone.

        Returns the lock, for workers to inherit: the kernel frees it only when its last holder ends.
        """
        lock = os.open(self._path / "workers.lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.warning("waiting for an earlier engine in %s to end", self._path)
            fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def shares(self, prepared: Prepared, options: Options) -> BookingFiles:
        holder = f"model {options.names[0][:100]} on port {options.port}"
        largest = prepared.setup.largest_grant
        devices = sorted(prepared.devices, key=lambda device: device.label)
        try:
            return BookingFiles(
                [
                    BookingFile(self._path / each.label, holder, max(each.capacity, largest))
                    for each in devices
                ]
            )
        except OSError as error:
            raise self._unusable(error) from error

    def unnamed_file(self) -> int:
        """A file that goes when the front does, however that ends."""
        with tempfile.TemporaryFile(dir=self._path) as file:
            return os.dup(file.fileno())

    def _unusable(self, error: OSError) -> Unservable:
        message = f"cannot use state folder {self._path}: {error}. Name another with --state-dir."
        return Unservable("StateDirUnusable", message)
