"""Makes a server's standard output and error safe to write to, whatever becomes of their reader.

A write to a pipe, a socket or a terminal waits for as long as nobody reads. So a server writes to a pipe of
its own instead, which threads always empty. That covers C libraries and child processes too.
"""

import atexit
import contextlib
import io
import logging
import os
import select
import stat
import sys
import threading

log = logging.getLogger(__name__)

# This much waits for a slow reader. Lines beyond it are dropped.
_BACKLOG_BYTES = 2**20
# A process that ends waits this long for its reader to take the backlog.
_EXIT_SECONDS = 2.0
_pumps: list["_Pump"] = []


def unblock_output() -> None:
    """From now on, output that cannot be written is dropped. Call `flush_output` before an `os._exit`."""
    waiting = []
    for name in ("stdout", "stderr"):
        # A stream that was closed at the start, or that a caller has replaced, is left as it is.
        if (stream := getattr(sys, name)) is None or stream is not getattr(sys, f"__{name}__"):
            continue
        descriptor = stream.fileno()
        raw = _LossyFile(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True))
        # A file takes or refuses a write at once. It is written directly, so a crash loses no line.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            waiting.append(descriptor)
    # Streams that have one reader share a pump, which keeps their lines in order.
    if len(waiting) == 2 and os.path.sameopenfile(*waiting):
        _pumps.append(_Pump(waiting))
    else:
        _pumps.extend(_Pump([descriptor]) for descriptor in waiting)
    atexit.register(flush_output)


def flush_output() -> None:
    """Gives the readers a moment to take what is waiting."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for pump in _pumps:
        pump.flush()


class _LossyFile(io.FileIO):
    """A file that drops what a full disk refuses."""

    def write(self, data: bytes) -> int:  # type: ignore[override]
        with contextlib.suppress(OSError):
            super().write(data)
        return len(data)


class _Pump:
    """Puts a pipe in the place of some descriptors, and owns the backlog between it and their reader.

    One thread moves the pipe's bytes to the backlog. Another writes those out, and is the only one to wait.
    """

    def __init__(self, descriptors: list[int]) -> None:
        self._target = os.dup(descriptors[0])
        # The entrance stays open, so the pipe never ends.
        self._source, entrance = os.pipe()
        os.set_blocking(self._source, False)
        for descriptor in descriptors:
            os.dup2(entrance, descriptor)
        self._backlog = bytearray()
        self._dropped_lines = 0
        self._changed = threading.Condition()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="output", daemon=True).start()

    def flush(self) -> None:
        self._take()
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _EXIT_SECONDS)

    def _read(self) -> None:
        while select.select([self._source], [], []):
            self._take()

    def _take(self) -> None:
        with self._changed, contextlib.suppress(BlockingIOError):
            data = os.read(self._source, _BACKLOG_BYTES)
            if len(self._backlog) < _BACKLOG_BYTES:
                self._backlog += data
                self._changed.notify_all()
            else:
                self._dropped_lines += data.count(b"\n")

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                # A pipe takes this much in one piece, so other writers' lines do not cut into ours.
                part = self._backlog[: select.PIPE_BUF]
            written = self._send(part[: part.rfind(b"\n") + 1] or part)
            with self._changed:
                del self._backlog[:written]
                self._changed.notify_all()
                dropped = 0 if self._backlog else self._dropped_lines
                self._dropped_lines -= dropped
            if dropped:
                log.warning("dropped %d lines of output, since nobody was reading", dropped)

    def _send(self, data: bytearray) -> int:
        """Returns how many of the bytes are done with. Those for a reader that has ended count too."""
        try:
            return os.write(self._target, data)
        except BlockingIOError:
            select.select([], [self._target], [])
            return 0
        except OSError:
            return len(data)
