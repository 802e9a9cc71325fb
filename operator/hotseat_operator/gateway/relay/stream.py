"""Copies replicas' streams to a client, and reads their marks, so that any replica can resume the stream."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
import msgspec
from aiohttp import web

from hotseat_engine.contract import MARK, Mark, Origin, Progress, Resume
from hotseat_operator.gateway.record import CLIENT_GONE, RECORD
from hotseat_shared.http.events import HEADERS, EventWriter, SentEvents

_MARKED = b"\n\n" + MARK
_marks = msgspec.json.Decoder(Mark)


class _ClientGone(Exception):
    """The client has disconnected. aiohttp's own error for that would be taken for a lost replica."""


class Stream:
    """One client's stream, across all the replicas that serve it. It owns the tokens that the client has had.

    It never looks inside an event. The engine's `front/http/failover.py` writes the marks that it reads.
    """

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=HEADERS)
        self.tokens = 0
        self.sent = SentEvents()
        # It is given the stream's last events, before the client is.
        self.before_end: Callable[[bytes], Awaitable[None]] | None = None
        self._choices: dict[int, Progress] = {}
        self._origin: Origin | None = None
        self._request = request
        self._writer = EventWriter(self._send)

    @property
    def resume(self) -> Resume | None:
        return Resume(self._origin, self._choices) if self._origin else None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Sends keep-alives inside the `with`, which ends early if the client leaves or stops reading."""
        try:
            async with self._writer.kept_alive():
                yield
        except (_ClientGone, TimeoutError):
            self._request[RECORD].refused = CLIENT_GONE
            if self._request.transport:
                self._request.transport.abort()

    async def write(self, events: bytes) -> None:
        try:
            await self._writer.write(events)
        except ConnectionError as error:
            raise _ClientGone from error

    async def copy(self, answer: aiohttp.ClientResponse) -> bytes | None:
        """Passes on one replica's marked events. Returns its error event if it declined to go on.

        Raises `aiohttp.ClientError` if the replica is lost. Events after its last mark are then never sent.
        """
        reader = MarkReader()
        while data := await answer.content.readany():
            passed, last, error = [], False, None
            for events, mark in reader.feed(data):
                last = mark.last
                if mark.declined:
                    error = events
                else:
                    self._note(mark)
                    self.sent.note(events)
                    passed.append(events)
                self._request[RECORD].tally.read_mark(mark.receipt, self.tokens, last=last)
            if last and not error and self.before_end:
                await self.before_end(passed[-1])
            if last:
                # The connection is reused only if the response is read to its end, which follows at once.
                # That comes first, since a client that has seen the end may leave, or send its next request.
                with contextlib.suppress(aiohttp.ClientError):
                    await answer.content.readany()
            if passed:
                await self.write(b"".join(passed))
            if last:
                return error
        raise aiohttp.ClientPayloadError("the stream ended before its last mark")

    def _note(self, mark: Mark) -> None:
        if not self.tokens and (mark.tokens or mark.last):
            self._request[RECORD].note_output()
        if mark.error:
            self._request[RECORD].refused = mark.error
        self._origin = self._origin or mark.origin
        progress = self._choices.setdefault(mark.choice, Progress())
        progress.tokens += mark.tokens
        progress.finished |= mark.finished
        self.tokens += len(mark.tokens)

    async def _send(self, events: bytes) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
        await self.response.write(events)


class MarkReader:
    """Cuts a replica's stream, however it arrives, into runs of events, each with its closing mark."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._searched = 0

    def feed(self, data: bytes) -> list[tuple[bytes, Mark]]:
        """Returns the runs that these bytes complete."""
        rest, runs, start = self._rest, [], 0
        rest += data
        while (at := rest.find(_MARKED, self._searched)) >= 0 and (end := rest.find(b"\n\n", at + 2)) >= 0:
            runs.append((bytes(rest[start : at + 2]), _marks.decode(rest[at + len(_MARKED) : end])))
            start = self._searched = end + 2
        # One event may be megabytes long, so the next search starts where this one ended.
        self._searched = (at if at >= 0 else max(len(rest) - len(_MARKED), start)) - start
        del rest[:start]
        return runs
