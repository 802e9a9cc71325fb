"""How engines that run alone divide a device: each writes what it may hold into a file that it keeps locked.

Workers inherit that lock, so a share counts until the engine's last process has ended, however it ends.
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
    def __init__(self, folder: Path, holder: str, capacity: int) -> None:
        """`folder` is the device's."""
        self.booking = 0
        self._folder = folder
        self._holder = holder
        self._capacity = capacity
        self._path = folder / f"{secrets.token_hex(8)}.share"
        folder.mkdir(exist_ok=True)
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        # Under its real name and not yet locked, it would be swept away as a dead engine's.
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
        """Never waits, since a neighbour that was stopped with the lock would freeze this front."""
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _others(self) -> Iterator[_Record]:
        for path in set(self._folder.glob("*.share")) - {self._path}:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield msgspec.json.decode(file.read(), type=_Record)
                else:
                    path.unlink()

    def _write(self, booking: int) -> None:
        # Padded to one length, a record overwrites the last in place, which a full disk allows too.
        padding = b" " * (20 - len(str(booking)))
        os.pwrite(self.descriptor, msgspec.json.encode(_Record(self._holder, booking)) + padding, 0)
        self.booking = booking


class BookingFiles:
    """A share of each rank's device. They rise all or none, and to the same size."""

    def __init__(self, shares: list[BookingFile]) -> None:
        """Every engine has them in one order, so that of two that want the same devices one gets all."""
        self._shares = shares
        self.descriptors = [share.descriptor for share in shares]

    def __enter__(self) -> None:
        """Workers run inside the `with`."""

    def __exit__(self, *_: object) -> None:
        for share in self._shares:
            share.close()

    @property
    def booking(self) -> int:
        return min(share.booking for share in self._shares)

    def grow(self, least: int, most: int) -> str | None:
        """As a share's. What the first ones book beyond the rest stays until the next `set`."""
        for share in self._shares:
            if shortage := share.grow(least, most):
                return shortage
            most = min(most, share.booking)
        return None

    def set(self, booking: int) -> bool:
        """False while any of them has yet to take it. It touches only the files that differ."""
        for share in self._shares:
            if share.booking != booking:
                share.set(booking)
        return all(share.booking == booking for share in self._shares)
