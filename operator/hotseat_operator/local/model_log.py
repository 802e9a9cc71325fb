"""A model's log under `hotseat up`: the latest lines of its engines, and of the decisions about them."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator

MOST_LINES = 5000
_LONGEST_LINE = 4000


class ModelLog:
    """Owns the lines. A writer never waits, so a reader that falls too far behind misses some."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MOST_LINES)
        self._written = 0
        self._closed = False
        self._changed = asyncio.Event()

    def write(self, source: str, text: str) -> None:
        for line in text.splitlines():
            self._lines.append(f"[{source}] {line[:_LONGEST_LINE]}\n")
            self._written += 1
        self._changed.set()

    def close(self) -> None:
        """Ends every `read` that follows the log."""
        self._closed = True
        self._changed.set()

    async def read(self, *, follow: bool) -> AsyncIterator[str]:
        """Yields what there is, and with `follow` what comes, in whole lines."""
        seen = 0
        while True:
            if new := self._written - seen:
                seen, missed = self._written, new - len(self._lines)
                gap = f"[hotseat] {missed} earlier lines are no longer kept\n" if missed > 0 else ""
                yield gap + "".join(itertools.islice(self._lines, max(-missed, 0), None))
            elif self._closed:
                return
            elif follow:
                self._changed.clear()
                await self._changed.wait()
            if not follow:
                return
