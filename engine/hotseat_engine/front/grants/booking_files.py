"""How engines that run alone divide a device: each writes its booking into a file that it keeps locked.

Workers inherit that lock, so a booking counts until the engine's last process has ended, however it ends.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hotseat_shared.sizes import format_size


class _Record(msgspec.Struct):
    holder: str
    booking: int


class BookingFile:
    """One engine's booking on one device: the most that it may be holding there.

    It owns a `.share` file in the device's folder. A booking rises only under the folder's own lock, after
    the files of all live engines have been added up.
    """

    def __init__(self, folder: Path, holder: str, capacity: int) -> None:
        """`holder` names this engine in the messages of those that it keeps waiting."""
        self.booking = 0
        self._folder = folder
        self._holder = holder
        self._capacity = capacity
        self._path = folder / f"{secrets.token_hex(8)}.share"
        folder.mkdir(exist_ok=True)
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        # The file gets its real name only once it is locked. A neighbour deletes any that is not.
        draft = self._path.with_suffix(".new")
        self.descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        self._write(0)
        draft.rename(self._path)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def grow(self, least: int, most: int) -> str | None:
        """Books as much of `most` as is free. If that is under `least`, it books nothing and says why."""
        try:
            with self._locked():
                others = list(self._others())
                free = max(self._capacity - sum(other.booking for other in others), self.booking)
                if free >= least:
                    self._write(max(min(most, free), self.booking))
                    return None
        except BlockingIOError:
            return f"another engine keeps the lock in {self._folder}"
        except (OSError, msgspec.DecodeError) as error:
            return f"the shares in {self._folder} cannot be read: {error}"
        holders = [f"{other.holder} has {format_size(other.booking)}" for other in others if other.booking]
        sizes = f"it needs {format_size(least)}, and {format_size(free)} of {format_size(self._capacity)}"
        return f"{sizes} is free; {', '.join(holders) or 'no other engine has any'}"

    def set(self, booking: int) -> None:
        """Books this much whether or not it fits, unless the lock is taken just now."""
        with contextlib.suppress(OSError), self._locked():
            self._write(booking)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Takes the device's lock without waiting, so that a stopped neighbour cannot freeze this front."""
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _others(self) -> Iterator[_Record]:
        """Reads the other live engines' files, and deletes those of dead engines."""
        for path in set(self._folder.glob("*.share")) - {self._path}:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield msgspec.json.decode(file.read(), type=_Record)
                else:
                    path.unlink()

    def _write(self, booking: int) -> None:
        # Records are padded to one length and overwritten in place, which works on a full disk too.
        padding = b" " * (20 - len(str(booking)))
        os.pwrite(self.descriptor, msgspec.json.encode(_Record(self._holder, booking)) + padding, 0)
        self.booking = booking


class BookingFiles:
    """An engine's booking file on each of its devices. They rise all or none, and to the same size."""

    def __init__(self, files: list[BookingFile]) -> None:
        """All engines list the files in one order, so that of two that want the same devices one gets all."""
        self._files = files
        self.descriptors = [file.descriptor for file in files]

    def close(self) -> None:
        for file in self._files:
            file.close()

    @property
    def booking(self) -> int:
        return min(file.booking for file in self._files)

    def grow(self, least: int, most: int) -> str | None:
        """Grows the booking on every device. Returns why not, or None.

        What the first devices book beyond the rest stays booked until the next `set`.
        """
        for file in self._files:
            if shortage := file.grow(least, most):
                return shortage
            most = min(most, file.booking)
        return None

    def set(self, booking: int) -> bool:
        """Writes the files whose booking differs. Returns False if any of them could not be written yet."""
        for file in self._files:
            if file.booking != booking:
                file.set(booking)
        return all(file.booking == booking for file in self._files)
