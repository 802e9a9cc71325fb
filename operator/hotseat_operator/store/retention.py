"""Removes what has expired. Reads leave such rows out, so it does not matter how late that happens."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import sqlalchemy as sa

from hotseat_operator.store import batch_lines, batches, files, responses, usage
from hotseat_operator.store.database import Database, StoreUnavailable

SWEEP_SECONDS = 600
# Each is given the time, removes as much as a short transaction can, and says whether it removed anything.
_REMOVERS: list[Callable[[sa.Connection, float], bool]] = [
    files.remove_expired,
    responses.remove_expired,
    batch_lines.remove_expired,
    batches.remove_expired,
    usage.remove_expired,
]


async def sweep(database: Database, now: float) -> None:
    for remove in _REMOVERS:
        while await database.run(remove, now):
            pass


async def keep_sweeping(database: Database) -> None:
    """Every gateway does this. Its first sweep also migrates the schema, or logs why it cannot."""
    while True:
        with contextlib.suppress(StoreUnavailable):
            await sweep(database, time.time())
        await asyncio.sleep(SWEEP_SECONDS)
