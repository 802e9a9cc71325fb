"""The spawner: it imports torch once, and forks a worker for each address that its front sends.

Importing torch would otherwise be most of a restart. The spawner itself runs no tensor operation and never
touches CUDA, since a fork after either would hang.
"""

import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import zmq

from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import Failing
from hotseat_engine.ipc.vocabulary import read_vocabulary
from hotseat_engine.worker.devices.faults import diagnose, is_lost_peer
from hotseat_shared import logs
from hotseat_shared.linux.lineage import die_with, name_process

# A rank that loses a peer waits this long to report it, so that the front blames the rank that failed first.
_BYSTANDER_SECONDS = 2.0
Work = Callable[[zmq.Socket[Any]], None]


def main(channel: socket.socket, front: int, vocabulary_fd: int, kind: str) -> None:
    die_with(front)
    name_process("hotseat-spawner")
    logs.configure(text="%(asctime)s %(levelname)s worker: %(message)s")
    # Modules never become garbage. Freezing them also keeps their pages shared with the forked workers.
    gc.disable()
    from hotseat_engine.worker.ranks import run_rank

    # Importing these starts no CUDA, and would otherwise take a turn's time. A worker reports any error.
    if kind == "cuda":
        with contextlib.suppress(Exception):
            importlib.import_module("hotseat_engine.worker.devices.gpu")
            importlib.import_module("triton")
    # Reading the vocabulary in a worker would stall its steps. If this fails, the front refuses all grammars.
    vocabulary = None
    with contextlib.suppress(ValueError):
        vocabulary = read_vocabulary(vocabulary_fd)
    gc.freeze()
    gc.enable()
    channel.send(b"ready")
    while address := channel.recv(256).decode():
        channel.send(str(_fork(lambda link: run_rank(link, vocabulary), address, front, channel)).encode())


def _fork(work: Work, address: str, front: int, channel: socket.socket) -> int:
    """Forks a worker and returns its pid. Forking twice lets the front adopt it, and so see when it ends."""
    reading, writing = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            parent = os.getpid()
            if (worker := os.fork()) == 0:
                channel.close()
                _be_worker(work, address, front, parent)
            os.setpgid(worker, worker)
            os.write(writing, str(worker).encode())
        finally:
            os._exit(1)
    os.close(writing)
    os.waitpid(parent, 0)
    worker = int(os.read(reading, 32))
    os.close(reading)
    return worker


def _be_worker(work: Work, address: str, front: int, parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.001)
    # A worker that outlived its front would hold memory that nobody accounts for.
    die_with(front)
    link = zmq.Context().socket(zmq.PAIR)
    link.hwm = 0
    link.connect(address)
    try:
        work(link)
    except Exception as error:
        if is_lost_peer(error):
            time.sleep(_BYSTANDER_SECONDS)
        if not isinstance(error, Unservable):
            logging.exception("the worker failed")
        link.send(msgspec.msgpack.encode(Failing(diagnose(error))))
    # The front ends a process that has failed, or is done. Exit handlers could hang on a broken context.
    while True:
        signal.pause()


main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
