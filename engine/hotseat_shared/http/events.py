"""Server-sent events, as the front and the gateway write them to a client."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

import msgspec

HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
# A silent stream gets this comment this often. A client that reads nothing for too long is dropped.
WAITING = b": waiting\n\n"
KEEP_ALIVE_SECONDS = 5.0
UNREAD_SECONDS = 300.0


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


def typed_event(kind: str, fields: Mapping[str, object]) -> bytes:
    """An event of the Responses or the Messages API, which has its type both as its name and in its data."""
    return b"event: %b\n%b" % (kind.encode(), event(msgspec.json.encode({"type": kind, **fields})))


def data_of(events: bytes) -> list[bytes]:
    """The data of each of these events."""
    return [line.removeprefix(b"data: ") for line in events.split(b"\n") if line.startswith(b"data: ")]


@dataclass
class SentEvents:
    """The first and the latest run of events that a client has had, from which an error event may go on."""

    first: bytes = b""
    latest: bytes = b""

    def note(self, events: bytes) -> None:
        if events and events != WAITING:
            self.first, self.latest = self.first or events, events


class EventWriter:
    """Writes one client's stream, and owns the task that sends keep-alives while the stream is silent.

    A write sets no timer of its own, because there is a write for every token. The keep-alive task finds a
    write that is stuck: it waits for the same lock, under a deadline.
    """

    def __init__(self, send: Callable[[bytes], Awaitable[None]], keep_alive: bytes = WAITING) -> None:
        self._send = send
        self._keep_alive = keep_alive
        self._writing = asyncio.Lock()
        self._due = time.monotonic() + KEEP_ALIVE_SECONDS

    async def write(self, events: bytes) -> None:
        async with self._writing:
            await self._write(events)

    @contextlib.asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Sends keep-alives inside the `with`. Raises `TimeoutError` if the client has stopped reading."""
        async with asyncio.timeout(None) as deadline:
            keeping = asyncio.create_task(self._keep(deadline))
            try:
                yield
            finally:
                keeping.cancel()

    async def _keep(self, deadline: asyncio.Timeout) -> None:
        # A client that has disconnected needs no handling here, because the server cancels its request.
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._due - time.monotonic())
                deadline.reschedule(asyncio.get_running_loop().time() + UNREAD_SECONDS)
                async with self._writing:
                    if time.monotonic() >= self._due:
                        await self._write(self._keep_alive)
                if deadline.expired():
                    return
                deadline.reschedule(None)

    async def _write(self, events: bytes) -> None:
        await self._send(events)
        self._due = time.monotonic() + KEEP_ALIVE_SECONDS
