"""Runs a test in a process of its own, with the stand-in driver on its path and Triton interpreting.

Both are settled when a process starts, and neither may leak into the other tests. The processes are
forked from one server, which has done the imports.
"""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import tempfile
from multiprocessing.connection import Connection
from unittest import mock

import pytest

from tests.standins import libcuda

_PRELOADED = [
    "torch._dynamo",
    "pytest",
    "tests.standins.interpreter",
    "hotseat_engine.worker.devices.gpu",
    "tests.engine.tiny",
]


@functools.cache
def _context():
    if shutil.which("cc") is None:
        pytest.skip("the stand-in driver needs a C compiler")
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    libcuda.build(folder)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1", LD_LIBRARY_PATH=path, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def _enter(module, name, arguments, outputs):
    # The server's own output goes to whichever test started it.
    for descriptor, output in enumerate(outputs, start=1):
        os.dup2(output.fileno(), descriptor)
    function = getattr(importlib.import_module(module), name)
    getattr(function, "__wrapped__", function)(**arguments)


def exit_code(function, **arguments):
    """Calls a module-level function in a child. A fault shows as a negative code."""
    return exit_codes(function, [arguments])[0]


def exit_codes(function, calls):
    """The same in several children at once, each with its own arguments."""
    outputs = [Connection(os.dup(descriptor), readable=False) for descriptor in (1, 2)]
    children = [
        _context().Process(target=_enter, args=(function.__module__, function.__name__, arguments, outputs))
        for arguments in calls
    ]
    with contextlib.ExitStack() as stack:
        for child in children:
            child.start()
            stack.callback(child.kill)
        for child in children:
            child.join()
    return [child.exitcode for child in children]


def in_cuda_process(test):
    @functools.wraps(test)
    def run(**arguments):
        assert exit_code(test, **arguments) == 0

    return run
