"""Files that outlast a process: how one is written, and how a state folder says which format it has."""

import os
import secrets
from pathlib import Path


class OtherFormat(Exception):
    """A state folder belongs to another version. The message is written for the user."""


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces a file in one step, so that a full disk or a crash leaves the old content or the new.

    A link is followed. Raises OSError, and then leaves nothing behind.
    """
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def open_state_folder(folder: Path, format: int) -> None:
    """Creates the folder if need be, and checks its `format` file. Raises OtherFormat or OSError.

    A blank file counts as none. Earlier versions left one if their first start met a full disk.
    """
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / "format"
    found = marker.read_text("utf-8-sig", "replace").strip("\0 \t\r\n") if marker.exists() else ""
    if not found:
        write_whole(marker, f"{format}\n")
    elif found != str(format):
        raise OtherFormat(f"state folder {folder} has format {found[:40]}, and this version reads {format}")
