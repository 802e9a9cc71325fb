"""Ties a process to its parent and its children, through Linux's prctl."""

import ctypes
import os
import signal

_SET_PDEATHSIG, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, however that happens."""
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that it can reap them."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def name_process(name: str) -> None:
    """Sets the name that `ps` and `top` show, because a fork keeps its parent's command line."""
    _prctl(_SET_NAME, name.encode())
