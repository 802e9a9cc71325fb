"""A queue of things to reconcile. Requests for the same one merge, and none is worked on twice at once."""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable

from hotseat_shared.backoff import Backoff

log = logging.getLogger(__name__)

# It returns the seconds until its key is due again, or None to wait for a change.
Reconcile = Callable[[str], Awaitable[float | None]]
# It is called with the key whose reconcile has raised, the error, and the seconds until the next try.
FailureHandler = Callable[[str, Exception, float], None]

_BACKOFF = Backoff(0.5, 60.0)
# Delays this long are shortened at random, or all that were first seen together would stay together.
_JITTERED_SECONDS = 10.0
# Routine work is let in at this rate, after a first burst.
_ROUTINE_A_SECOND, _ROUTINE_BURST = 4, 20


def log_failure(key: str, error: Exception, delay: float, *, expected: bool = False) -> None:
    log.warning("%s: will try again in %g s: %s", key, delay, error, exc_info=None if expected else error)


class WorkQueue:
    """Owns the keys that are due, and the timers of those that will be. It follows client-go's workqueue."""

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
        """Makes a key due. If it is added with several delays, the shortest holds."""
        loop, timer = asyncio.get_running_loop(), self._timers.get(key)
        if timer is None or loop.time() + delay < timer.when():
            if timer:
                timer.cancel()
            self._timers[key] = loop.call_later(delay, self._release, key)

    def add_routine(self, key: str, delay: float) -> None:
        """Adds a key at a limited rate, so that no amount of routine work crowds out the ledgers' writes."""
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

    async def run(self, reconcile: Reconcile, workers: int, failed: FailureHandler = log_failure) -> None:
        """Runs until cancelled. A reconcile that raises is tried again, after a back-off."""
        async with asyncio.TaskGroup() as tasks:
            for _ in range(workers):
                tasks.create_task(self._work(reconcile, failed))

    def _release(self, key: str) -> None:
        del self._timers[key]
        if key not in self._wanted and key not in self._active:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    async def _work(self, reconcile: Reconcile, failed: FailureHandler) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            try:
                delay = await reconcile(key)
                self._failures.pop(key, None)
            except Exception as error:
                self._failures[key] += 1
                delay = _BACKOFF.delay(self._failures[key])
                failed(key, error, delay)
            self._active.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            if delay is not None:
                self.add(key, delay * (random.uniform(0.6, 1) if delay >= _JITTERED_SECONDS else 1))
