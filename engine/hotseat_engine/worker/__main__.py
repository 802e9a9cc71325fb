"""A worker's entry: `python -m hotseat_engine.worker ADDRESS FRONT_PID`, run by its front."""

import ctypes
import gc
import logging
import os
import signal
import sys

import msgspec
import zmq

from hotseat_engine.core.messages import Failing
from hotseat_engine.errors import Unservable
from hotseat_engine.worker.faults import diagnose

_PR_SET_PDEATHSIG = 1


def main(address: str, front: int) -> None:
    # A worker that outlived its front would hold memory that nobody accounts for.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != front:
        return
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s worker: %(message)s")
    socket = zmq.Context().socket(zmq.PAIR)
    socket.hwm = 0
    socket.connect(address)
    try:
        # Importing torch is most of a restart, and a quarter of that would go on looking for garbage.
        gc.disable()
        from hotseat_engine.worker.loop import Loop

        gc.freeze()
        gc.enable()
        Loop(socket).run()
    except Exception as error:
        problem = diagnose(error)
        if not isinstance(error, Unservable):
            logging.exception("the worker failed")
    socket.send(msgspec.msgpack.encode(Failing(problem)))
    # The front ends a worker that has failed. Exit handlers could hang on a broken CUDA context.
    signal.pause()


main(sys.argv[1], int(sys.argv[2]))
