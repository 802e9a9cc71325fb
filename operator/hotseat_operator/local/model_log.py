"""A model's log under `hotseat up`: the latest lines of its engines, and of the decisions about them."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator

MOST_LINES = 5000
_BLOCK_LINES = 100
_LONGEST_LINE = 4000


class ModelLog:
    """Owns the lines. A writer never waits, so a reader that falls too far behind misses some."""

    def __init__(self) -> None:
        # Each request adds a line that is much like the last, so full blocks of them are compressed.
        self._blocks: deque[bytes] = deque(maxlen=MOST_LINES // _BLOCK_LINES)
        self._newest: list[str] = []
        self._written = 0
        self._closed = False
        self._changed = asyncio.Event()

    def write(self, source: str, text: str) -> None:
        for line in text.splitlines():
            self._newest.append(f"[{source}] {line[:_LONGEST_LINE]}\n")
            self._written += 1
            if len(self._newest) == _BLOCK_LINES:
                self._blocks.append(zlib.compress("".join(self._newest).encode(errors="replace")))
                self._newest = []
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
                seen, missed = self._written, new - MOST_LINES
                gap = f"[hotseat] {missed} earlier lines are no longer kept\n" if missed > 0 else ""
                yield gap + self._last(min(new, MOST_LINES))
            elif self._closed:
                return
            elif follow:
                self._changed.clear()
                await self._changed.wait()
            if not follow:
                return

    def _last(self, count: int) -> str:
        lines = self._newest
        for block in reversed(self._blocks):
            if len(lines) >= count:
                break
            lines = zlib.decompress(block).decode().splitlines(keepends=True) + lines
        return "".join(lines[-count:])
