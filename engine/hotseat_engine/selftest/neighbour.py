"""A second model on the same device, in a process of its own, which fills the grants that it is sent."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from hotseat_engine.contract import Footprint
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.selftest.gauges import memory_used
from hotseat_engine.selftest.random_model import random_parts
from hotseat_engine.worker.runner import Runner


class Neighbour:
    """This process's end of the pipe to the second model. `fill_grants` is the other end."""

    def __init__(self, link: Connection) -> None:
        self._link = link
        self.footprint: Footprint = self._link.recv()

    def resize(self, grant: int) -> None:
        self._link.send(grant)
        self._link.recv()

    def memory_used(self) -> int:
        self._link.send(None)
        return int(self._link.recv())


@contextmanager
def neighbour(setup: WorkerSetup) -> Iterator[Neighbour]:
    """Starts the second model, awake, and kills its process on exit."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=fill_grants, args=(setup, theirs))
    process.start()
    theirs.close()
    try:
        yield Neighbour(ours)
    except (EOFError, ConnectionError) as error:
        raise Unservable("WorkerDied", "the second model's process ended; its error is above") from error
    finally:
        process.kill()
        process.join()


def fill_grants(setup: WorkerSetup, link: Connection) -> None:
    runner = Runner(setup, parts=random_parts(setup.spec))
    link.send(runner.footprint)
    while True:
        if (grant := link.recv()) is None:
            link.send(memory_used(on_gpu=setup.device != "cpu"))
        else:
            runner.resize(grant)
            link.send(None)
