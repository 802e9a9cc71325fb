"""Writes usage behind, so that no request waits for the database."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from hotseat_operator.store import usage
from hotseat_operator.store.database import Database, StoreUnavailable

log = logging.getLogger(__name__)

# While the database is away this many requests are kept, in about 40Mi. Later ones are dropped.
MOST_UNWRITTEN = 100_000
_WRITE_SECONDS = 1.0
_ROWS_AT_ONCE = 1000
_LAST_WRITE_SECONDS = 5.0


class UsageWriter:
    """Owns the rows that the database does not have yet. A row leaves only once it is known to be there."""

    def __init__(self, database: Database, on_drop: Callable[[], None]) -> None:
        self._database = database
        self._on_drop = on_drop
        self._unwritten: list[usage.Row] = []
        self._due, self._writing = asyncio.Event(), asyncio.Lock()
        self._dropping = False

    def add(self, row: usage.Row) -> None:
        if len(self._unwritten) < MOST_UNWRITTEN:
            self._unwritten.append(row)
            self._due.set()
            return
        if not self._dropping:
            log.warning("the usage of %d requests waits for the database; more is dropped", MOST_UNWRITTEN)
        self._dropping = True
        self._on_drop()

    async def flush(self) -> None:
        """Writes the rows that wait now. Raises `StoreUnavailable`."""
        async with self._writing:
            for _ in range(0, len(self._unwritten), _ROWS_AT_ONCE):
                rows = self._unwritten[:_ROWS_AT_ONCE]
                await self._database.run(usage.insert, rows)
                del self._unwritten[: len(rows)]
                self._dropping = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Writes inside the `with`, and once more at its end."""
        task = asyncio.create_task(self._keep_writing())
        try:
            yield
        finally:
            task.cancel()
            try:
                await asyncio.wait_for(self.flush(), _LAST_WRITE_SECONDS)
            except (StoreUnavailable, TimeoutError):
                log.warning("the usage of %d requests is lost, as the database is away", len(self._unwritten))

    async def _keep_writing(self) -> None:
        while await self._due.wait():
            await asyncio.sleep(_WRITE_SECONDS)
            with contextlib.suppress(StoreUnavailable):
                await self.flush()
            if not self._unwritten:
                self._due.clear()
