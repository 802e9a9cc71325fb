"""A queue of things to reconcile. Requests for the same one merge, and none is worked on twice at once."""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable

from hotseat_operator.kube.runtime.client import ApiError
from hotseat_operator.kube.runtime.metrics import RECONCILE_ERRORS

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 60.0
_LONG_SECONDS = 10.0
# What is not urgent is let in at this rate, after a first burst.
_ROUTINE_A_SECOND, _ROUTINE_BURST = 4, 20


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: Counter[str] = Counter()
        self._routine: set[str] = set()
        self._last_routine = -math.inf

    @property
    def depth(self) -> int:
        return len(self._wanted)

    def add(self, key: str, delay: float = 0.0) -> None:
        """Of several delays, the shortest holds."""
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer is None or loop.time() + delay < timer.when():
            if timer:
                timer.cancel()
            self._timers[key] = loop.call_later(delay, self._release, key)

    def add_routine(self, key: str, delay: float) -> None:
        """For news that can wait. However much of it there is, it does not crowd out the ledgers' writes."""
        now = asyncio.get_running_loop().time()
        if key not in self._routine:
            self._last_routine = (
                max(self._last_routine, now - _ROUTINE_BURST / _ROUTINE_A_SECOND) + 1 / _ROUTINE_A_SECOND
            )
            self._routine.add(key)
            asyncio.get_running_loop().call_at(max(self._last_routine, now + delay), self._admit, key)

    def _admit(self, key: str) -> None:
        self._routine.remove(key)
        self.add(key)

    async def run(self, reconcile: Callable[[str], Awaitable[float | None]], workers: int) -> None:
        """`reconcile` returns after how long it wants to run again. One that raises is retried."""
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(self._work(reconcile))

    def _release(self, key: str) -> None:
        del self._timers[key]
        if key not in self._wanted and key not in self._active:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    async def _work(self, reconcile: Callable[[str], Awaitable[float | None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            try:
                delay = await reconcile(key)
                self._failures.pop(key, None)
            except Exception as error:
                self._failures[key] += 1
                RECONCILE_ERRORS.inc()
                delay = min(0.25 * 2 ** min(self._failures[key], 10), _LONGEST_BACKOFF_SECONDS)
                log.warning(
                    "%s: will try again in %g s: %s",
                    key,
                    delay,
                    error,
                    exc_info=not isinstance(error, ApiError),
                )
            self._active.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            if delay is not None:
                # Or all that were first seen together would come round together, for ever.
                self.add(key, delay * (random.uniform(0.6, 1) if delay >= _LONG_SECONDS else 1))
