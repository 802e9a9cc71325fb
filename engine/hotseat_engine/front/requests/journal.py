"""Every open request, with each token made for it so far. A new worker carries on from here."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hotseat_engine.contract import Problem
from hotseat_engine.front.requests.poison import CrashRecord
from hotseat_engine.ipc.messages import Abort, Generate, Token, ToWorker
from hotseat_shared.refusal import Refusal


class Unread:
    """What a client has yet to read. The choices of one request share it."""

    def __init__(self) -> None:
        self._items: deque[Token | Refusal] = deque()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, item: Token | Refusal) -> None:
        self._items.append(item)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def take(self) -> Token | Refusal | None:
        return self._items.popleft() if self._items else None

    async def wait(self) -> None:
        if not self._items:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival


@dataclass(eq=False)
class Entry:
    order: Generate
    made: list[int]
    unread: Unread
    arrived: float = field(default_factory=time.monotonic)
    suspicion: CrashRecord = field(default_factory=CrashRecord)

    @property
    def length(self) -> int:
        return len(self.order.tokens) + len(self.made)

    def continuation(self) -> Generate:
        return replace(
            self.order, tokens=self.order.tokens + self.made, isolate_until=self.suspicion.isolate_until
        )


class Journal:
    def __init__(self, changed: Callable[[], None]) -> None:
        # Oldest first.
        self.entries: dict[int, Entry] = {}
        self._changed = changed
        self._made = 0
        self._ids = itertools.count()
        self._send: Callable[[ToWorker], None] | None = None

    def connect(self, send: Callable[[ToWorker], None] | None) -> None:
        """Names the worker that runs the requests from now on, or that there is none."""
        self._send = send
        # The most suspect go last, so that the others get to show whether they run.
        for entry in sorted(self.entries.values(), key=lambda entry: entry.suspicion.deaths):
            self._tell(entry.continuation())

    def open(self, order: Generate, made: list[int], unread: Unread) -> Entry:
        """The journal numbers the request. `made` is what another replica has made of it."""
        entry = Entry(replace(order, request=next(self._ids)), list(made), unread)
        self.entries[entry.order.request] = entry
        self._tell(entry.continuation())
        self._changed()
        return entry

    def close(self, entry: Entry) -> None:
        if entry.order.request in self.entries:
            self._drop(entry)
            self._changed()

    def refuse(self, entries: list[Entry], refusal: Refusal) -> None:
        for entry in entries:
            entry.unread.put(refusal)
            self._drop(entry)
        if entries:
            self._changed()

    def blame(self, requests: list[int], fault: Problem) -> bool:
        """A worker has died in a step of these requests. True if one of them may explain that."""
        entries = [self.entries[request] for request in requests if request in self.entries]
        for entry in entries:
            entry.suspicion = entry.suspicion.after(fault, entry.length, self._made - len(entry.made))
        if len(requests) == len(entries) == 1 and entries[0].suspicion.proven:
            message = f"this request ends the worker every time that it runs: {fault.message}"
            self.refuse(entries, Refusal(500, message, code="poison"))
        return any(entry.suspicion.explains for entry in entries)

    def record(self, tokens: list[Token]) -> None:
        before = len(self.entries)
        for token in tokens:
            if entry := self.entries.get(token.request):
                if token.token is not None:
                    entry.made.append(token.token)
                    self._made += 1
                entry.unread.put(token)
                if token.finish:
                    del self.entries[token.request]
        if len(self.entries) < before:
            self._changed()

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.order.request]
        self._tell(Abort(entry.order.request))

    def _tell(self, order: ToWorker) -> None:
        if self._send:
            self._send(order)
