"""The connection to one engine's control port, dialled again for as long as the replica may be alive."""

import asyncio
import logging
from collections.abc import Callable

import aiohttp
import msgspec

from hotseat_engine.contract import (
    CONTROL_PATH,
    HEARTBEAT_SECONDS,
    Adapters,
    Evict,
    Order,
    Patience,
    Problem,
    Report,
    Trust,
    gateway_token,
    token_digest,
)
from hotseat_operator.api import protocol
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_shared.backoff import Backoff

log = logging.getLogger(__name__)

# The pause grows slowly, so that an engine that is starting is soon reached.
_REDIAL_BACKOFF = Backoff(first=0.05, longest=1.0, factor=1.1)
_MISMATCH_SECONDS = 10.0


class Link:
    """Owns one WebSocket: it hands each report to `hear`, and None when the connection is lost.

    Messages sent while it is down are dropped, since the arbiter works them out again from the next report.
    """

    def __init__(
        self, client: aiohttp.ClientSession, record: ReplicaRecord, hear: Callable[[Report | None], None]
    ) -> None:
        self.record = record
        # Why an engine that answers cannot be used.
        self.error: Problem | None = None
        # The engine's adapters. Until a controller has set them, the engine keeps those that it has.
        self.adapters: Adapters | None = None
        self._client = client
        self._hear = hear
        self._outbox: asyncio.Queue[Order] | None = None
        self._eviction = Evict(None)
        self._patience = Patience(record.terms.timeout)
        self._trust = Trust()

    def set_gateway_key(self, key: bytes) -> None:
        if (trust := Trust((token_digest(gateway_token(key, self.record.model)),))) != self._trust:
            self._trust = trust
            self.send(trust)

    def set_patience(self, patience: Patience) -> None:
        if patience != self._patience:
            self._patience = patience
            self.send(patience)

    def set_adapters(self, adapters: Adapters) -> None:
        if adapters != self.adapters:
            self.adapters = adapters
            self.send(adapters)

    def evict(self, why: str | None) -> None:
        """Tells the engine why it must refuse requests, or with None that it may take them again."""
        if why != self._eviction.why:
            self._eviction = Evict(why)
            self.send(self._eviction)

    def send(self, message: Order) -> None:
        if self._outbox is not None:
            self._outbox.put_nowait(message)

    async def run(self) -> None:
        failures = 0
        while True:
            failures += 1
            pause = _REDIAL_BACKOFF.delay(failures)
            if self.record.control:
                try:
                    await self._converse(self.record.control + CONTROL_PATH)
                    failures, pause = 1, _REDIAL_BACKOFF.first
                except* (aiohttp.ClientError, OSError):
                    pass
                except* ValueError as errors:
                    message = f"cannot understand replica {self.record.name}: {errors.exceptions[0]}"
                    log.error("%s", message)
                    self.error = Problem(protocol.MISMATCH, message)
                    pause = _MISMATCH_SECONDS
                if self._outbox is not None:
                    self._outbox = None
                    self._hear(None)
            await asyncio.sleep(pause)

    async def _converse(self, url: str) -> None:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            channel = await self._client.ws_connect(
                url, heartbeat=HEARTBEAT_SECONDS, headers={"Authorization": f"Bearer {self.record.token}"}
            )
        async with channel, asyncio.TaskGroup() as tasks:
            self._outbox = asyncio.Queue()
            # The adapters go first, since a new front holds requests for unknown names until its first order.
            if self.adapters:
                self.send(self.adapters)
            if self._trust.digests:
                self.send(self._trust)
            self.send(self._patience)
            self.send(self._eviction)
            sending, adapters = tasks.create_task(_drain(self._outbox, channel)), None
            async for message in channel:
                if message.type == aiohttp.WSMsgType.BINARY:
                    report, self.error = protocol.read(message.data, Report), None
                    # A report leaves the adapters out if they are as in the one before.
                    adapters = adapters if report.adapters is None else report.adapters
                    self._hear(msgspec.structs.replace(report, adapters=adapters))
            sending.cancel()


async def _drain(outbox: asyncio.Queue[Order], channel: aiohttp.ClientWebSocketResponse) -> None:
    while True:
        await channel.send_bytes(msgspec.json.encode(await outbox.get()))
