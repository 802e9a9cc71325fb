"""Keeps responses in the store, without letting a slow or absent database hold up their clients."""

import asyncio
import contextlib
import logging
from collections.abc import Collection

from hotseat_operator.store import responses
from hotseat_operator.store.database import Database, StoreUnavailable
from hotseat_operator.store.responses import StoredResponse

log = logging.getLogger(__name__)

# The end of a response waits this long for its row, so that the client's next request finds it anywhere.
_WRITE_WAIT_SECONDS = 1.0
_RETRY_SECONDS = 1.0
# The most that waits in memory for the database.
MAX_UNWRITTEN_BYTES = 64 * 2**20


class Archive:
    """Owns the responses that the database does not have yet. Reads see those too."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[str, tuple[StoredResponse, asyncio.Task[None]]] = {}
        # The response that has each item of those.
        self._unwritten_items: dict[str, StoredResponse] = {}
        self._unwritten_bytes = 0
        self._retrying = asyncio.Lock()

    @property
    def has_room(self) -> bool:
        return self._unwritten_bytes < MAX_UNWRITTEN_BYTES

    async def add(self, response_id: str, stored: StoredResponse, item_ids: list[str]) -> None:
        behind = self._retrying.locked() or self._database.fault
        writing = asyncio.create_task(self._write(response_id, stored, item_ids))
        self._unwritten[response_id] = stored, writing
        self._unwritten_items |= dict.fromkeys(item_ids, stored)
        self._unwritten_bytes += _size(stored)
        if not behind:
            await asyncio.wait([writing], timeout=_WRITE_WAIT_SECONDS)

    async def find(self, owner: str, response_id: str) -> StoredResponse | None:
        if (unwritten := self._unwritten.get(response_id)) and unwritten[0].owner == owner:
            return unwritten[0]
        if not response_id.isprintable():
            return None
        return await self._database.run(responses.find, owner, response_id)

    async def with_items(self, owner: str, item_ids: Collection[str]) -> list[bytes]:
        """The responses that have any of these items in their output."""
        unwritten, others = set(), []
        for item_id in item_ids:
            if (stored := self._unwritten_items.get(item_id)) and stored.owner == owner:
                unwritten.add(stored.response)
            elif item_id.isprintable():
                others.append(item_id)
        written = await self._database.run(responses.with_items, owner, others) if others else []
        return [*unwritten, *written]

    async def delete(self, owner: str, response_id: str) -> bool:
        # A write that is under way would bring it back.
        if unwritten := self._unwritten.get(response_id):
            await asyncio.wait([unwritten[1]], timeout=2 * _RETRY_SECONDS)
            if response_id in self._unwritten:
                raise StoreUnavailable
        return response_id.isprintable() and await self._database.run(responses.delete, owner, response_id)

    async def close(self) -> None:
        if writes := [writing for _, writing in self._unwritten.values()]:
            _, late = await asyncio.wait(writes, timeout=2 * _RETRY_SECONDS)
            if late:
                log.warning("%d responses are not stored, since the database is not available", len(late))
            for writing in late:
                writing.cancel()

    async def _write(self, response_id: str, stored: StoredResponse, item_ids: list[str]) -> None:
        async def written() -> bool:
            with contextlib.suppress(StoreUnavailable):
                await self._database.run(responses.add, response_id, stored, item_ids)
                return True
            return False

        try:
            if self._database.fault or not await written():
                # While the database is down, one write tries it for all.
                async with self._retrying:
                    while not await written():
                        await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._unwritten.pop(response_id, None)
            for item_id in item_ids:
                self._unwritten_items.pop(item_id, None)
            self._unwritten_bytes -= _size(stored)


def _size(stored: StoredResponse) -> int:
    return len(stored.input) + len(stored.response)
