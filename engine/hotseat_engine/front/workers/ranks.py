"""A replica's workers, one for each device. They start and end together, and rank 0 speaks for all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from hotseat_engine.contract import Problem
from hotseat_engine.front.workers.process import WorkerProcess
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.ipc.messages import ToWorker


class Ranks:
    def __init__(self, workers: list[WorkerProcess]) -> None:
        self.workers = workers
        # Why they were ended; None if they had done nothing wrong.
        self.fault: Problem | None = None
        # The rank that it began with. None if they hung, since each then waits for the others.
        self.culprit: int | None = None
        self._ending = False

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, spawner: Spawner, count: int) -> AsyncIterator["Ranks"]:
        """On the way out all are killed and reaped, so their memory is known to be free."""
        async with contextlib.AsyncExitStack() as stack:
            ranks = cls(
                [await stack.enter_async_context(WorkerProcess.running(spawner)) for _ in range(count)]
            )
            stack.callback(ranks.kill, None)
            yield ranks

    def send(self, order: ToWorker) -> None:
        self.workers[0].channel.send(order)

    def kill(self, fault: Problem | None, culprit: int | None = None) -> None:
        """The first cause counts, and a death that has already happened goes before it."""
        if not self._ending:
            self._ending = True
            deaths = [(worker.death, rank) for rank, worker in enumerate(self.workers) if worker.death]
            self.fault, self.culprit = deaths[0] if deaths else (fault, culprit)
            for worker in self.workers:
                worker.kill()

    def stopped(self) -> int | None:
        """A rank that a signal has stopped."""
        return next((rank for rank, worker in enumerate(self.workers) if worker.is_stopped()), None)

    async def lose_one(self) -> None:
        """Waits until any has ended, and then kills the rest."""
        await asyncio.wait([worker.ended for worker in self.workers], return_when=asyncio.FIRST_COMPLETED)
        self.kill(None)
