"""Tells a child process that has stalled from one that starts slowly, before it has a heartbeat."""

import time
from pathlib import Path

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS

# Counted from after the name in /proc/PID/stat, these are minor faults, major faults and virtual size.
_PROGRESS_FIELDS = (7, 9, 20)
# A loop that allocates for ever looks like progress, so the whole wait is limited to this many time-outs.
_MOST_TIMEOUTS = 30


class Stall:
    """Watches one process's page faults, and keeps the time since they last changed.

    A process that imports keeps touching new pages, however slow its disk. One that hangs does not.
    """

    def __init__(self, pid: int, timeout: float) -> None:
        self._stat = Path(f"/proc/{pid}/stat")
        self._timeout = timeout
        self._progress: list[str] = []
        self._looked = time.monotonic()
        self._silent = self._waited = 0.0

    def is_stuck(self) -> bool:
        """Call this once a beat. Time in which the front did not run is not held against the process."""
        now = time.monotonic()
        passed, self._looked = min(now - self._looked, 2 * BEAT_SECONDS), now
        before, self._progress = self._progress, self._read()
        self._silent = self._silent + passed if self._progress == before else 0.0
        self._waited += passed
        return self._silent >= self._timeout or self._waited >= _MOST_TIMEOUTS * self._timeout

    def _read(self) -> list[str]:
        try:
            fields = self._stat.read_text().rpartition(")")[2].split()
        except OSError:
            return []
        return [fields[index] for index in _PROGRESS_FIELDS]
