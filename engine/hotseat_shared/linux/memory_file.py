"""A file in memory that has no name, and ends with its last descriptor."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
# libc is called directly, because Pythons built for old systems, such as conda's, lack `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(label: str) -> int:
    """Creates the file and returns its descriptor. The label shows in /proc."""
    descriptor: int = _libc.memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
