"""The C library's heap, which keeps freed pages for itself unless it is told otherwise."""

import ctypes

_libc = ctypes.CDLL(None)


def trim_heap() -> None:
    """Hands the heap's free pages back to the kernel. Only glibc needs this, or offers it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
