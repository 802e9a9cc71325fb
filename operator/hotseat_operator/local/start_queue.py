"""Has models start a few at a time.

A start keeps a core busy for seconds, mostly with imports. If all began at once, all would end at once.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Container, Sequence

from hotseat_engine.contract import Problem

QUEUED = Problem("Starting", "it starts after other models, or when a request comes for it", transient=True)
# A model that takes longer is probably waiting for a download or a GPU, so it no longer holds up the others.
PATIENCE_SECONDS = 30.0
_REVIEW_SECONDS = 0.1


def next_to_start(
    waiting: Sequence[str], starting: Collection[str], requested: Container[str], places: int
) -> str | None:
    """Models that have requests go first, and wait only for each other."""
    if first := next((key for key in waiting if key in requested), None):
        return first if sum(key in requested for key in starting) < places else None
    return waiting[0] if waiting and len(starting) < places else None


class StartQueue:
    """Owns the order in which models start. A model keeps its place from its sizing until it is ready.

    `places` tells how many may start at once, and `requested` which models have open requests. `admitted`
    is called with each model whose wait is over.
    """

    def __init__(
        self,
        places: Callable[[], int],
        requested: Callable[[], Container[str]],
        admitted: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._places = places
        self._requested = requested
        self._admitted = admitted
        self._clock = clock
        self._waiting: list[str] = []
        # When each model got its place.
        self._starting: dict[str, float] = {}
        self._any_waiting = asyncio.Event()

    def admits(self, key: str) -> bool:
        """Whether the model may start a process now. If not, it has joined the queue."""
        if key not in self._starting and key not in self._waiting:
            self._waiting.append(key)
            self._any_waiting.set()
            self.review()
        return key in self._starting

    def finish(self, key: str) -> None:
        """Frees the place of a model that is ready or has failed."""
        self._starting.pop(key, None)

    def remove(self, key: str) -> None:
        self.finish(key)
        self._waiting = [each for each in self._waiting if each != key]

    def review(self) -> None:
        now, requested, places = self._clock(), self._requested(), self._places()
        busy = {key for key, since in self._starting.items() if now - since < PATIENCE_SECONDS}
        while key := next_to_start(self._waiting, busy, requested, places):
            self._waiting.remove(key)
            self._starting[key] = now
            busy.add(key)
            self._admitted(key)

    async def run(self) -> None:
        """Runs until cancelled. It sleeps while no model waits."""
        while True:
            await self._any_waiting.wait()
            await asyncio.sleep(_REVIEW_SECONDS)
            self.review()
            if not self._waiting:
                self._any_waiting.clear()
