"""Finds the batches' work in the store, and does this gateway's part of it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable

import sqlalchemy as sa

from hotseat_operator.gateway.batches import stages
from hotseat_operator.gateway.batches.open_lines import OpenLines
from hotseat_operator.gateway.batches.outlook import Outlook, placements_of
from hotseat_operator.gateway.batches.schedule import Allowance, allowances
from hotseat_operator.gateway.directory import Directory
from hotseat_operator.gateway.http.shutdown import GracefulShutdown
from hotseat_operator.gateway.keys import Callers
from hotseat_operator.gateway.record import Recorder
from hotseat_operator.gateway.relay.dispatch import Dispatcher
from hotseat_operator.store import batch_lines, batches
from hotseat_operator.store.batch_lines import Queue
from hotseat_operator.store.batches import Batch, ClaimLost, Status
from hotseat_operator.store.database import Database, StoreUnavailable

log = logging.getLogger(__name__)

# The longest time between two rounds, while there are batches and while there are none.
BUSY_SECONDS, IDLE_SECONDS = 0.5, 5.0
# The most memory that a gateway's open lines take together, by their sizes.
_OPEN_BYTES = 32 * 2**20
_STAGES_AT_ONCE = 4
# A gateway that ends waits this long for the store to take its last results.
_LEAVING_SECONDS = 2.0


class Runner:
    """Owns this gateway's claims: the open lines of each queue, and a task for each batch's stage.

    `_round` is all that it does. It holds nothing that the store could not give to another gateway.
    """

    def __init__(
        self,
        database: Database,
        directory: Directory,
        callers: Callers,
        dispatcher: Dispatcher,
        recorder: Recorder,
    ) -> None:
        self._database = database
        self._directory = directory
        self._callers = callers
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._name = secrets.token_hex(8)
        self._open: dict[tuple[str, str], OpenLines] = {}
        self._stages: set[asyncio.Task[None]] = set()
        self._warned: set[str] = set()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    @contextlib.asynccontextmanager
    async def running(self, shutdown: GracefulShutdown | None) -> AsyncIterator[None]:
        """Works inside the `with`, or until a drain begins. Then it hands its lines to the other gateways."""
        task = asyncio.create_task(self._run(shutdown))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def outlook(self) -> Outlook:
        return self._outlook(await self._database.run(batch_lines.queues))

    async def _run(self, shutdown: GracefulShutdown | None) -> None:
        try:
            while not (shutdown and shutdown.begun):
                self._woken.clear()
                pause = IDLE_SECONDS
                try:
                    pause = BUSY_SECONDS if await self._round() else IDLE_SECONDS
                except StoreUnavailable:
                    # Open lines run on, and their results wait for the store.
                    await asyncio.sleep(BUSY_SECONDS)
                    pause = BUSY_SECONDS if self._open else IDLE_SECONDS
                except Exception:
                    log.exception("the batches' runner has met an error")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
        finally:
            await self._leave()

    async def _round(self) -> bool:
        """Says whether there is any batch that has not ended."""
        await self._store_results()
        unended, queues = await self._database.run(_survey)
        now, unfinished = time.time(), {queue.batch for queue in queues}
        for batch in unended.values():
            running = batch.status == Status.IN_PROGRESS and batch.id in unfinished and now < batch.expires_at
            if not running and batch.claimed_until <= now and len(self._stages) < _STAGES_AT_ONCE:
                await self._begin_stage(batch)
        outlook = self._outlook(queues)
        self._warn(unended.values(), outlook)
        allowed = allowances(outlook.queues, outlook.placements, now)
        for key in self._open.keys() - {(queue.batch, queue.model) for queue in allowed}:
            await self._hand_back(self._open.pop(key))
        for queue, allowance in allowed.items():
            await self._fill(queue, unended[queue.batch], allowance, _OPEN_BYTES // len(allowed))
        return bool(unended)

    def _outlook(self, queues: list[Queue]) -> Outlook:
        """A batch stands still while its owner has no key, so a key's rotation may have a gap."""
        now, owners = time.time(), {queue.owner for queue in queues}
        known = {owner for owner in owners if self._callers.named(owner)}
        runnable = [queue for queue in queues if queue.owner in known and now < queue.expires_at]
        return Outlook(runnable, self._directory.models, now)

    async def _store_results(self) -> None:
        counts = Counter[str]()
        for lines in self._open.values():
            counts[lines.queue.model] += len(lines.sizes)
        placements = placements_of(counts, self._directory.models)
        for lines in [lines for lines in self._open.values() if lines.sizes]:
            model = lines.queue.model
            lines.count_time(placements[model], len(lines.sizes) / counts[model])
            if time.monotonic() - lines.renewed > batches.CLAIM_SECONDS / 3:
                await self._database.run(batch_lines.renew, lines.queue, self._name, list(lines.sizes))
                lines.renewed = time.monotonic()
            if lines.results or lines.seconds:
                done = lines.results[:]
                await self._database.run(batch_lines.record, lines.queue, done, lines.seconds)
                lines.stored(done)

    async def _fill(self, queue: Queue, batch: Batch, allowance: Allowance, most_bytes: int) -> None:
        if (lines := self._open.get(key := (queue.batch, queue.model))) is None:
            lines = OpenLines(
                queue, batch.endpoint, self._callers, self._dispatcher, self._recorder, self.wake
            )
            self._open[key] = lines
        lines.due = time.monotonic() + allowance.deferred_seconds
        count, size = allowance.lines - queue.running, most_bytes - sum(lines.sizes.values())
        if count > 0 and size > 0:
            for line in await self._database.run(batch_lines.claim, queue, self._name, count, size):
                lines.start(line)

    async def _hand_back(self, lines: OpenLines) -> None:
        lines.stop()
        if lines.sizes:
            await self._database.run(batch_lines.record, lines.queue, lines.results[:], lines.seconds)
            await self._database.run(batch_lines.release, lines.queue, self._name)

    async def _begin_stage(self, batch: Batch) -> None:
        if claimed := await self._database.run(batches.claim, batch):
            self._stages.add(task := asyncio.create_task(self._stage(claimed)))
            task.add_done_callback(self._stages.discard)

    async def _stage(self, batch: Batch) -> None:
        """If it fails, some gateway begins it again once the claim has expired."""
        try:
            if batch.status == Status.VALIDATING:
                await stages.validate(self._database, batch, self._directory)
            else:
                await stages.finalize(self._database, batch)
        except (ClaimLost, StoreUnavailable):
            pass
        except Exception:
            log.exception("batch %s: it has met an error while %s", batch.id, batch.status)
        self.wake()

    def _warn(self, unended: Iterable[Batch], outlook: Outlook) -> None:
        warnings = {batch.id: outlook.warnings(batch) for batch in unended}
        self._warned &= warnings.keys()
        for batch_id in {batch_id for batch_id, own in warnings.items() if own} - self._warned:
            self._warned.add(batch_id)
            log.warning("batch %s: %s", batch_id, warnings[batch_id][0].message)

    async def _leave(self) -> None:
        for task in self._stages:
            task.cancel()
        for lines in self._open.values():
            lines.stop()
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                for lines in self._open.values():
                    await self._hand_back(lines)


def _survey(connection: sa.Connection) -> tuple[dict[str, Batch], list[Queue]]:
    """The queues are read last, so that a batch in progress with none of them has really ended."""
    unended = {batch.id: batch for batch in batches.unended(connection)}
    queues = batch_lines.queues(connection) if unended else []
    return unended, [queue for queue in queues if queue.batch in unended]
