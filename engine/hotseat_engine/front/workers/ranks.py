"""A replica's workers, one for each device. They start and end together, and rank 0 speaks for all."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from hotseat_engine.contract import Problem
from hotseat_engine.front.workers.process import WorkerProcess
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.ipc.messages import ToWorker


class Ranks:
    """One set of worker processes, from their fork until all have been reaped.

    It owns the processes, and the first cause of their end. `process.py` has a single one.
    """

    def __init__(self, workers: list[WorkerProcess]) -> None:
        self.workers = workers
        # Why the workers were killed. It stays None if only the grant was too small.
        self.fault: Problem | None = None
        # The rank that failed first. It is None after a hang, since every rank then waits for the others.
        self.culprit: int | None = None
        self._killed = False

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, spawner: Spawner, count: int) -> AsyncIterator["Ranks"]:
        """Forks the workers. On exit it kills and reaps all of them, so their memory is known to be free."""
        async with contextlib.AsyncExitStack() as stack:
            ranks = cls(
                [await stack.enter_async_context(WorkerProcess.running(spawner)) for _ in range(count)]
            )
            stack.callback(ranks.kill, None)
            yield ranks

    def send(self, message: ToWorker) -> None:
        """Sends a message to rank 0, which passes on what the others need."""
        self.workers[0].channel.send(message)

    def kill(self, fault: Problem | None, culprit: int | None = None) -> None:
        """Kills every rank. Only the first call counts, and a death before it is taken as the cause."""
        if not self._killed:
            self._killed = True
            deaths = [(worker.death, rank) for rank, worker in enumerate(self.workers) if worker.death]
            self.fault, self.culprit = deaths[0] if deaths else (fault, culprit)
            for worker in self.workers:
                worker.kill()

    def stopped_rank(self) -> int | None:
        """The first rank that a signal has stopped, if there is one."""
        return next((rank for rank, worker in enumerate(self.workers) if worker.is_stopped()), None)

    async def until_one_ends(self) -> None:
        """Waits until any worker has ended, and then kills the rest."""
        await asyncio.wait([worker.ended for worker in self.workers], return_when=asyncio.FIRST_COMPLETED)
        self.kill(None)
