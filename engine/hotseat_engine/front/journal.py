"""Every open request, with each token made for it so far. A new worker carries on from here."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hotseat_engine.core.messages import Abort, Generate, Token, ToWorker
from hotseat_engine.front.refusal import Refusal


@dataclass(eq=False)
class Entry:
    order: Generate
    made: list[int] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    # What its client has yet to read.
    unread: asyncio.Queue[Token | Refusal] = field(default_factory=asyncio.Queue)

    @property
    def length(self) -> int:
        return len(self.order.tokens) + len(self.made)

    def continuation(self) -> Generate:
        return replace(self.order, tokens=self.order.tokens + self.made)


class Journal:
    def __init__(self, changed: Callable[[], None]) -> None:
        # Oldest first.
        self.entries: dict[int, Entry] = {}
        self._changed = changed
        self._ids = itertools.count()
        self._send: Callable[[ToWorker], None] | None = None

    def connect(self, send: Callable[[ToWorker], None] | None) -> None:
        """Names the worker that runs the requests from now on, or that there is none."""
        self._send = send
        for entry in self.entries.values():
            self._tell(entry.continuation())

    def open(self, order: Generate) -> Entry:
        """The journal numbers the request."""
        entry = Entry(replace(order, request=next(self._ids)))
        self.entries[entry.order.request] = entry
        self._tell(entry.order)
        self._changed()
        return entry

    def close(self, entry: Entry) -> None:
        if self.entries.pop(entry.order.request, None):
            self._tell(Abort(entry.order.request))
            self._changed()

    def refuse(self, entries: list[Entry], refusal: Refusal) -> None:
        for entry in entries:
            entry.unread.put_nowait(refusal)
            self.close(entry)

    def record(self, tokens: list[Token]) -> None:
        for token in tokens:
            if entry := self.entries.get(token.request):
                if token.token is not None:
                    entry.made.append(token.token)
                entry.unread.put_nowait(token)
                if token.finish:
                    del self.entries[token.request]

    def _tell(self, order: ToWorker) -> None:
        if self._send:
            self._send(order)
