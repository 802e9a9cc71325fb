"""Removes the partial files of downloads that were cut off.

huggingface_hub downloads into a file with a random name, which nothing ever resumes. It removes that
file on an error, but not when the process ends first.
"""

import contextlib
import re
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

_PARTIAL = re.compile(r"(?P<etag>[^.]+)\.[0-9a-f]{8}\.incomplete")


def remove_own() -> None:
    """Removes the partial files that this process has open. Call it just before the process ends."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if _PARTIAL.fullmatch((file := descriptor.readlink()).name):
                file.unlink()


def remove_abandoned() -> None:
    """Removes the partial files of killed processes. A live download, on any machine, holds a lock."""
    cache = Path(constants.HF_HUB_CACHE)
    for file in cache.glob("*/blobs/*.incomplete"):
        if name := _PARTIAL.fullmatch(file.name):
            lock = cache / ".locks" / file.parents[1].name / f"{name['etag']}.lock"
            # A lock that is held raises a timeout, which is an OSError too.
            with contextlib.suppress(OSError), FileLock(lock, timeout=0, mode=0o664):
                file.unlink()
