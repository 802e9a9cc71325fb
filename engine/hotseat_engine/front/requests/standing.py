"""Whose request a task serves, and a queue in which keys take turns."""

import asyncio
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar

from hotseat_engine.ipc.messages import Standing

# `http/admission.py` sets it from the headers. The priority is in the body, so it is added later.
request_standing: ContextVar[Standing] = ContextVar("request_standing", default=Standing())  # noqa: B039


class FairSemaphore:
    """A semaphore whose waiters go one key at a time, so that one key's flood delays no other key."""

    def __init__(self, count: int = 1) -> None:
        self._free = count
        # The key whose turn is next comes first.
        self._waiters: dict[Hashable, deque[asyncio.Future[None]]] = {}

    async def acquire(self) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(request_standing.get().share, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiters:
            waiters = self._waiters.pop(key := next(iter(self._waiters)))
            turn = waiters.popleft()
            if waiters:
                self._waiters[key] = waiters
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()
