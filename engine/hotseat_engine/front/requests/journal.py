"""Every open request, with each token or result made for it so far. A new worker carries on from here."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from msgspec.structs import replace

from hotseat_engine.contract import REACH_TOKENS, Problem, reach
from hotseat_engine.front.requests.poison import CrashRecord
from hotseat_engine.ipc.messages import Abort, Generate, Pool, Pooled, Standing, Texts, Token, ToWorker
from hotseat_shared.http.limits import FairBound
from hotseat_shared.http.refusal import Refusal

Result = TypeVar("Result", Token, Pooled)


class Unread(Generic[Result]):
    """The queue of results and refusals that a client has yet to read. The choices of a request share one."""

    def __init__(self) -> None:
        self._items: deque[Result | Refusal] = deque()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, item: Result | Refusal) -> None:
        self._items.append(item)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def take(self) -> Result | Refusal | None:
        return self._items.popleft() if self._items else None

    async def wait(self) -> None:
        if not self._items:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival


@dataclass(eq=False)
class Entry:
    """One open choice. The scheduler and the metrics count each as a request."""

    # The message that asks for it from the start of its answer, and the tokens generated for it so far.
    request: Generate
    made: list[int]
    unread: Unread[Token]
    arrived: float = field(default_factory=time.monotonic)
    # Its wait for the device counts from here: its arrival or, for a line, when it has become due.
    since: float = field(init=False)
    crashes: CrashRecord = field(default_factory=CrashRecord)
    # The KV that a turn must hold for it, in tokens. It is stored, since each report reads every entry's.
    reach: int = field(init=False)

    def __post_init__(self) -> None:
        self.since = self.arrived
        self.extend_reach()

    @property
    def prompt(self) -> int:
        return len(self.request.tokens)

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.made)

    @property
    def limit(self) -> int:
        return self.request.limit

    @property
    def begun(self) -> bool:
        return bool(self.made)

    def extend_reach(self) -> None:
        self.reach = reach(self.prompt, len(self.made), self.limit)

    def continuation(self) -> Generate:
        """The message that asks a worker to go on from the last token."""
        return replace(
            self.request, tokens=self.request.tokens + self.made, isolate_until=self.crashes.isolate_until
        )


class PoolEntry:
    """A request to a pooling model, or a part of a very large one. Its texts get their results in order."""

    # It needs no KV.
    reach = 0

    def __init__(self, request: Pool, unread: Unread[Pooled]) -> None:
        self.request = request
        self.unread = unread
        self.arrived = self.since = time.monotonic()
        self.crashes = CrashRecord()
        # How many texts have their results.
        self.done = 0
        self._lengths = np.frombuffer(request.texts.lengths, np.int32)
        # The tokens of the other texts. They are all prompt, since nothing is generated.
        self.prompt = int(self._lengths.sum())

    @property
    def length(self) -> int:
        return self.prompt

    @property
    def limit(self) -> int:
        return self.prompt

    @property
    def begun(self) -> bool:
        return bool(self.done)

    def advance(self, count: int) -> None:
        self.prompt -= int(self._lengths[self.done : self.done + count].sum())
        self.done += count

    def continuation(self) -> Pool:
        """The message that asks a worker to go on from the last result."""
        return replace(self.request, first=self.done, isolate_until=self.crashes.isolate_until)


AnyEntry = Entry | PoolEntry


class Journal:
    """Owns every open request and its progress, so that a request outlives any worker.

    A request's `EventStream` or `RowStream` opens and closes its entries. The supervisor connects each new
    worker and records its results. `changed` is called whenever an entry comes, goes or needs more KV.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        # The entries by their number, oldest first.
        self.entries: dict[int, AnyEntry] = {}
        # Each entry is also in one of these. A batch's line is deferred at first, and due later.
        self.interactive: dict[int, AnyEntry] = {}
        self.due: dict[int, AnyEntry] = {}
        self.deferred: dict[int, AnyEntry] = {}
        self._shares = FairBound()
        self._changed = changed
        # The number of tokens generated, or of texts pooled, for all requests.
        self._made = 0
        self._ids = itertools.count()
        self._send: Callable[[ToWorker], None] | None = None
        self._longest: int | None = None

    def connect(self, send: Callable[[ToWorker], None] | None) -> None:
        """Sends every open request, and each later one, to this worker. None means that there is none."""
        self._send = send
        # The requests most suspected of crashes go last, so that the others can show whether they run.
        for entry in sorted(self.entries.values(), key=lambda entry: entry.crashes.deaths):
            self._to_worker(entry.continuation())

    def has_room(self, standing: Standing, count: int, limit: int) -> bool:
        """Whether this many more entries of one key fit. An empty journal takes any request."""
        return not self.entries or self._shares.admits(standing.share, count, limit, reserve=limit)

    def open(self, sequence: Generate, made: list[int], unread: Unread[Token]) -> Entry:
        """Numbers a request and sends it to the worker. `made` is what another replica generated for it."""
        entry = Entry(replace(sequence, request_id=next(self._ids)), list(made), unread)
        self._enter(entry)
        if self._fit(entry):
            self._to_worker(entry.continuation())
        self._changed()
        return entry

    def open_texts(self, texts: Texts, unread: Unread[Pooled], standing: Standing) -> PoolEntry:
        """Numbers a request to a pooling model, and sends it to the worker."""
        entry = PoolEntry(Pool(next(self._ids), texts, standing=standing), unread)
        self._enter(entry)
        self._to_worker(entry.continuation())
        self._changed()
        return entry

    @property
    def choices(self) -> list[Entry]:
        """The entries that generate."""
        return [entry for entry in self.entries.values() if isinstance(entry, Entry)]

    @property
    def pressing(self) -> Iterable[AnyEntry]:
        """The entries that a turn must have room for. Deferred lines count only while there is no other."""
        if self.interactive or self.due:
            return itertools.chain(self.interactive.values(), self.due.values())
        return self.deferred.values()

    def promote(self, now: float) -> None:
        """Notes which lines have become due. The worker does the same by itself."""
        due = [entry for entry in self.deferred.values() if (entry.request.standing.due or 0.0) <= now]
        for entry in due:
            entry.since, number = now, entry.request.request_id
            self.due[number] = self.deferred.pop(number)
        if due:
            self._changed()

    def shorten(self, longest: int) -> None:
        """Ends every request at this length at the latest, since the next workers have KV for no more."""
        self._longest = longest
        for entry in self.choices:
            self._fit(entry)
        self._changed()

    def close(self, entry: AnyEntry) -> None:
        """Aborts a request, unless it has ended already."""
        if entry.request.request_id in self.entries:
            self._drop(entry)
            self._changed()

    def refuse(self, entries: Sequence[AnyEntry], refusal: Refusal) -> None:
        """Aborts these requests, and tells their clients why."""
        for entry in entries:
            entry.unread.put(refusal)
            self._drop(entry)
        if entries:
            self._changed()

    def blame(self, requests: list[int], fault: Problem, text_ends: Sequence[int] = ()) -> bool:
        """Notes that a worker died in a step of these requests, and refuses one that is proven to be poison.

        Returns True if one of them may explain the death, which then does not count against the replica.
        `text_ends` is as in the heartbeat.
        """
        entries = [self.entries[request] for request in requests if request in self.entries]
        ends = dict(zip(requests, text_ends, strict=False))
        for entry in entries:
            if isinstance(entry, Entry):
                entry.crashes = entry.crashes.after(fault, entry.length, self._made - len(entry.made))
            else:
                # Its own other texts show that the device works, as other requests do.
                end = ends[entry.request.request_id]
                entry.crashes = entry.crashes.after(fault, entry.done, self._made, end)
        if len(requests) == len(entries) == 1 and entries[0].crashes.proven:
            request, culprit = entries[0].request, "this request"
            if isinstance(request, Pool):
                culprit = f"input {request.texts.index + text_ends[0] - 1}"
            message = f"{culprit} ends the worker every time that it runs: {fault.message}"
            self.refuse(entries, Refusal(500, message, code="poison", lasting=True))
        return any(entry.crashes.explains for entry in entries)

    def record(self, tokens: list[Token]) -> None:
        """Keeps the tokens of one step, and queues each for its client."""
        changed = False
        for token in tokens:
            if isinstance(entry := self.entries.get(token.request_id), Entry):
                if token.token is not None:
                    entry.made.append(token.token)
                    self._made += 1
                    if len(entry.made) % REACH_TOKENS == 0:
                        entry.extend_reach()
                        changed = True
                entry.unread.put(token)
                if token.finish:
                    self._forget(entry)
                    changed = True
        if changed:
            self._changed()

    def record_pooled(self, results: list[Pooled]) -> None:
        """Counts the texts of one step as done, and queues their rows for their clients."""
        before = len(self.entries)
        for result in results:
            if isinstance(entry := self.entries.get(result.request_id), PoolEntry):
                entry.advance(result.count)
                self._made += result.count
                entry.unread.put(result)
                if not entry.prompt:
                    self._forget(entry)
        if len(self.entries) < before:
            self._changed()

    def _fit(self, entry: Entry) -> bool:
        """Lowers a request's limit to the longest that is served. Refuses it, if it is past that already."""
        if self._longest is None or entry.limit <= self._longest:
            return True
        if entry.length >= self._longest:
            message = f"to make room for adapters, the context length has fallen to {self._longest} tokens"
            self.refuse([entry], Refusal(409, message, code="model_changed"))
            return False
        entry.request = replace(entry.request, limit=self._longest)
        entry.extend_reach()
        return True

    def _enter(self, entry: AnyEntry) -> None:
        number, standing = entry.request.request_id, entry.request.standing
        if standing.due is None:
            kind = self.interactive
        else:
            kind = self.due if standing.due <= entry.arrived else self.deferred
        self.entries[number] = kind[number] = entry
        self._shares.add(standing.share, 1)

    def _forget(self, entry: AnyEntry) -> None:
        for entries in (self.entries, self.interactive, self.due, self.deferred):
            entries.pop(entry.request.request_id, None)
        self._shares.add(entry.request.standing.share, -1)

    def _drop(self, entry: AnyEntry) -> None:
        self._forget(entry)
        self._to_worker(Abort(entry.request.request_id))

    def _to_worker(self, message: ToWorker) -> None:
        if self._send:
            self._send(message)
