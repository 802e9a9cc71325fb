"""Notices that a model's folder or bucket was overwritten between one front of a replica and the next.

A front reads its model again when it starts, so a crash would otherwise change the answers in silence.
"""

import contextlib
import hashlib
import logging
from pathlib import Path

import msgspec

from hotseat_engine.contract import Problem
from hotseat_engine.errors import few
from hotseat_shared.stored import write_whole

log = logging.getLogger(__name__)

# A larger file is known by its size and its time of change, since reading it would delay the start.
_HASHED_BYTES = 64 * 2**20


class _Record(msgspec.Struct):
    folder: str
    stamps: dict[str, str]
    format: int = 1


def overwritten(state_dir: Path, folder: Path, files: list[str]) -> Problem | None:
    """Compares the files with those that the replica's first front found, which that front records."""
    file = state_dir / "model.json"
    # A bucket that has been overwritten is copied to another snapshot, beside the first.
    place = folder.parent if folder.parent.name == "snapshots" else folder
    now = _Record(str(place), {name: _stamp(folder / name) for name in files})
    first = None
    with contextlib.suppress(OSError, msgspec.DecodeError):
        first = msgspec.json.decode(file.read_bytes(), type=_Record)
    if first is None or first.folder != now.folder:
        try:
            write_whole(file, msgspec.json.encode(now))
        except OSError as error:
            log.warning("a later change to the model's files will go unnoticed: %s", error)
        return None
    if not (changed := sorted({name for name, _ in first.stamps.items() ^ now.stamps.items()})):
        return None
    problem = Problem(
        "ModelChanged",
        f"the model in {folder} has changed since this replica first loaded it ({few(changed)}), and the "
        "restarted engine serves the new files. To accept that, delete its Pod or restart `hotseat up`.",
    )
    log.warning("%s", problem.message)
    return problem


def _stamp(file: Path) -> str:
    status = file.stat()
    if status.st_size > _HASHED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
