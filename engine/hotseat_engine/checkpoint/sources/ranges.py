"""Downloads one file in parallel ranges, and goes on from where an earlier attempt ended."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Literal

import msgspec

from hotseat_shared.stored import write_whole

# A range is in memory until it is written, so together these bound what a download takes there.
RANGE_BYTES, _PARALLEL = 8 * 2**20, 16
_RECORD_SECONDS = 2.0


class _Record(msgspec.Struct):
    """The ranges of a partial file that are safely on disk."""

    ranges: set[tuple[int, int]]
    format: Literal[1] = 1


def download(
    read: Callable[[int, int], memoryview],
    size: int,
    partial: Path,
    whole: Path,
    progress: Callable[[int], None],
) -> None:
    """Fills `partial`, and then renames it to `whole`. The caller keeps other processes from both."""
    record = partial.with_suffix(".ranges")
    wanted = {(start, min(start + RANGE_BYTES, size)) for start in range(0, size, RANGE_BYTES)}
    done = wanted & _recorded(record, partial, size)
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666)

    def copy(start: int, end: int) -> tuple[int, int]:
        content, written = read(start, end), 0
        while written < len(content):
            written += os.pwrite(descriptor, content[written:], start + written)
        return start, end

    def save() -> None:
        # The bytes reach the disk before the record of them does, so a node's crash leaves no hole.
        os.fsync(descriptor)
        write_whole(record, msgspec.json.encode(_Record(done)))

    try:
        os.ftruncate(descriptor, size)
        pool, due = ThreadPoolExecutor(_PARALLEL), time.monotonic() + _RECORD_SECONDS
        copies = [pool.submit(copy, *each) for each in sorted(wanted - done)]
        count = sum(end - start for start, end in done)
        try:
            for finished in as_completed(copies):
                done.add(span := finished.result())
                progress(count := count + span[1] - span[0])
                if time.monotonic() > due:
                    save()
                    due = time.monotonic() + _RECORD_SECONDS
        finally:
            pool.shutdown(cancel_futures=True)
            done |= {each.result() for each in copies if not (each.cancelled() or each.exception())}
            if done != wanted:
                with contextlib.suppress(OSError):
                    save()
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    partial.replace(whole)
    record.unlink(missing_ok=True)


def _recorded(record: Path, partial: Path, size: int) -> set[tuple[int, int]]:
    """A record that is unreadable, or has outlived its file, is removed."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if partial.stat().st_size == size:
            return msgspec.json.decode(record.read_bytes(), type=_Record).ranges
    record.unlink(missing_ok=True)
    return set()
