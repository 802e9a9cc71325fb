"""Runs the arbiters of all GPUs and the links to all replicas."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import aiohttp

from hotseat_engine.contract import Adapters, Patience, Problem, Report
from hotseat_operator.api.shared_gpu import Booking
from hotseat_operator.arbiter.arbiter import Arbiter
from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.link import Link
from hotseat_operator.arbiter.platform import Lease, Platform, ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.turns.yielding import step_limit
from hotseat_operator.policy.usage import Usage, missing_max_wait

# It is called with a GPU, and with those of its replicas whose report, grant or lateness has changed.
Listener = Callable[[str, list[str]], None]
# A replica can begin or cease to miss its maxWait with time alone. That is noticed within this long.
_REVIEW_SECONDS = 2.0
_CATCH_UP_SECONDS, _CATCH_UP_SECONDS_EACH = 5.0, 0.02


class Fleet:
    """Owns an `Arbiter` for each GPU and a `Link` for each replica, and connects the two.

    Swaps need nothing else, so they go on whatever the controllers do. The controllers tell the fleet which
    GPUs and replicas exist, and ask it what each replica has reported and holds. Read `arbiter.py` next.
    """

    def __init__(self, platform: Platform, client: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self._platform = platform
        self._client = client
        self._tasks = tasks
        self._listeners: list[Listener] = []
        self._arbiters: dict[str, Arbiter] = {}
        self._links: dict[str, Link] = {}
        self._gateway_key: bytes | None = None
        self._running: dict[Arbiter | Link, asyncio.Task[None]] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, platform: Platform) -> AsyncIterator["Fleet"]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as client, asyncio.TaskGroup() as tasks:
            fleet = cls(platform, client, tasks)
            reviewing = tasks.create_task(fleet._review_lateness())
            yield fleet
            for task in (reviewing, *fleet._running.values()):
                task.cancel()

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def set_gateway_key(self, key: bytes) -> None:
        """Has every engine believe the gateways that have this key, when they say whose a request is."""
        if key != self._gateway_key:
            self._gateway_key = key
            for link in self._links.values():
                link.set_gateway_key(key)

    def set_gpu(self, gpu: str, capacity: int, eviction: str | None = None) -> None:
        """Adds or updates a GPU. While it has an `eviction`, its replicas refuse requests for that reason."""
        arbiter = self._arbiters.get(gpu) or self._start_arbiter(gpu, capacity)
        arbiter.capacity, arbiter.eviction = capacity, eviction
        for name in arbiter.states:
            self._links[name].evict(self._eviction(self._links[name].record))
        arbiter.poke()

    def drop_gpu(self, gpu: str) -> None:
        if arbiter := self._arbiters.pop(gpu, None):
            self._running.pop(arbiter).cancel()
            for state in arbiter.states.values():
                for other in self._arbiters_of(state.record):
                    other.poke()

    def doubt_lease(self, gpu: str) -> None:
        """Has the GPU's Lease read again, since something else has changed or deleted it."""
        if arbiter := self._arbiters.get(gpu):
            arbiter.doubt()

    def set_replica(self, record: ReplicaRecord) -> None:
        """Adds a replica, or updates its record."""
        link = self._links.get(record.name)
        if link is None:
            link = Link(self._client, record, lambda report: self._hear(record, report))
            self._links[record.name] = link
            if self._gateway_key:
                link.set_gateway_key(self._gateway_key)
            self._dial(link)
        elif link.record == record:
            return
        link.record = record
        for arbiter in self._arbiters_of(record):
            sibling = None if record.name in arbiter.states else self._sibling(record)
            arbiter.put_replica(record, link.send, sibling=sibling)
            link.evict(self._eviction(record))
            self._set_patience(arbiter)

    def set_adapters(self, name: str, adapters: Adapters) -> None:
        if link := self._links.get(name):
            link.set_adapters(adapters)

    def drop_replica(self, name: str) -> None:
        if link := self._links.pop(name, None):
            self._running.pop(link).cancel()
            for arbiter in self._arbiters_of(link.record):
                arbiter.remove_replica(name)
                self._set_patience(arbiter)

    async def catch_up(self) -> None:
        """Waits a few seconds at most, until each GPU has a ledger and each running replica has reported."""
        seconds = _CATCH_UP_SECONDS + _CATCH_UP_SECONDS_EACH * (len(self._arbiters) + len(self._links))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not all(map(self.lease, self._arbiters)) or any(
                    link.record.up and not self.report(name) for name, link in self._links.items()
                ):
                    await asyncio.sleep(0.1)

    # What is known of a replica.

    def replica(self, name: str) -> ReplicaRecord | None:
        return self._links[name].record if name in self._links else None

    def report(self, name: str) -> Report | None:
        """Returns a replica's last report, or None while it cannot be reached."""
        arbiter = self._first_arbiter(name)
        return arbiter.states[name].report if arbiter else None

    def adapters(self, name: str) -> Adapters | None:
        """Returns what `set_adapters` last gave a replica."""
        return self._links[name].adapters if name in self._links else None

    def usage(self, name: str) -> Usage:
        """Returns how busy a replica has been, and how often late. It is all zero for an unknown one."""
        arbiter = self._first_arbiter(name)
        return arbiter.usage(name) if arbiter else Usage()

    def link_error(self, name: str) -> Problem | None:
        """Returns why a replica that answers cannot be understood."""
        return self._links[name].error if name in self._links else None

    def max_wait_missed(self, name: str) -> Problem | None:
        """Returns a problem for as long as a replica keeps missing its maxWait."""
        if (record := self.replica(name)) is None:
            return None
        return missing_max_wait(self.usage(name), " and ".join(record.gpus), record.terms.max_wait)

    def grant(self, gpu: str, name: str) -> int:
        ledger = self._ledger(gpu)
        return ledger.replicas[name].grant if ledger and name in ledger.replicas else 0

    # What is known of a GPU.

    def replicas_on(self, gpu: str) -> list[ReplicaRecord]:
        arbiter = self._arbiters.get(gpu)
        return [state.record for state in arbiter.states.values()] if arbiter else []

    def lease(self, gpu: str) -> Lease | None:
        """Returns None until the GPU has a ledger. A replica started before would be booked for all of it.

        A holder that has ended is left out.
        """
        lease = self._arbiters[gpu].lease if gpu in self._arbiters else None
        return replace(lease, holder=None) if lease and lease.holder not in self._links else lease

    def bookings(self, gpu: str) -> list[Booking]:
        ledger = self._ledger(gpu)
        entries = sorted(ledger.replicas.items()) if ledger else []
        return [Booking(replica=name, bytes=entry.booking) for name, entry in entries]

    def departed(self, gpu: str) -> list[str]:
        """See `Arbiter.departed`."""
        return self._arbiters[gpu].departed() if gpu in self._arbiters else []

    def silent(self, gpu: str) -> list[str]:
        """See `Arbiter.silent`."""
        return self._arbiters[gpu].silent() if gpu in self._arbiters else []

    def unaccounted(self, gpu: str) -> list[str]:
        """See `Arbiter.unaccounted`."""
        return self._arbiters[gpu].unaccounted() if gpu in self._arbiters else []

    def _start_arbiter(self, gpu: str, capacity: int) -> Arbiter:
        arbiter = self._arbiters[gpu] = Arbiter(gpu, capacity, self._platform, peers=self._arbiters)
        self._running[arbiter] = self._tasks.create_task(
            arbiter.run(lambda before: self._ledger_written(gpu, before))
        )
        for link in self._links.values():
            if gpu in link.record.gpus:
                arbiter.put_replica(link.record, link.send)
                # Only arbiters keep reports. An engine sends its report again on each new connection.
                self._dial(link)
        self._set_patience(arbiter)
        return arbiter

    def _set_patience(self, arbiter: Arbiter) -> None:
        """Tells each replica on a GPU its timeout, and how short its neighbours need its steps to be."""
        for name, state in arbiter.states.items():
            neighbours = (
                other.record.terms
                for shared in self._arbiters_of(state.record)
                for other in shared.states.values()
                if other.record.name != name
            )
            self._links[name].set_patience(Patience(state.record.terms.timeout, step_limit(neighbours)))

    def _dial(self, link: Link) -> None:
        if link in self._running:
            self._running[link].cancel()
        self._running[link] = self._tasks.create_task(link.run())

    def _hear(self, record: ReplicaRecord, report: Report | None) -> None:
        for arbiter in self._arbiters_of(record):
            arbiter.hear(record.name, report)
        for gpu in record.gpus:
            self._notify(gpu, [record.name])

    def _ledger_written(self, gpu: str, before: Ledger | None) -> None:
        ledger, earlier = self._ledger(gpu), before.replicas if before else {}
        entries = ledger.replicas if ledger else {}
        self._notify(gpu, [name for name, entry in entries.items() if entry != earlier.get(name)])

    async def _review_lateness(self) -> None:
        missed: dict[str, Problem | None] = {}
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            before, missed = missed, {name: self.max_wait_missed(name) for name in self._links}
            for name, problem in missed.items():
                if problem != before.get(name):
                    self._notify(self._links[name].record.gpus[0], [name])

    def _notify(self, gpu: str, replicas: list[str]) -> None:
        for listener in self._listeners:
            listener(gpu, replicas)

    def _ledger(self, gpu: str) -> Ledger | None:
        return self._arbiters[gpu].ledger if gpu in self._arbiters else None

    def _arbiters_of(self, record: ReplicaRecord) -> list[Arbiter]:
        return [self._arbiters[gpu] for gpu in record.gpus if gpu in self._arbiters]

    def _first_arbiter(self, name: str) -> Arbiter | None:
        record = self.replica(name)
        return next(iter(self._arbiters_of(record)), None) if record else None

    def _eviction(self, record: ReplicaRecord) -> str | None:
        return next((each.eviction for each in self._arbiters_of(record) if each.eviction), None)

    def _sibling(self, record: ReplicaRecord) -> ReplicaState | None:
        states = (state for arbiter in self._arbiters.values() for state in arbiter.states.values())
        return next((state for state in states if record.model and state.record.model == record.model), None)
