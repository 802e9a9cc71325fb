"""All GPUs' arbiters and all replicas' links: the core that both adapters drive."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import aiohttp

from hotseat_engine.contract import Patience, Problem, Report
from hotseat_operator.api.shared_gpu import Booking
from hotseat_operator.arbiter.arbiter import Arbiter
from hotseat_operator.arbiter.ledger import Ledger
from hotseat_operator.arbiter.link import Link
from hotseat_operator.arbiter.platform import Lease, Member, Platform
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.placement.gpu_load import Resident
from hotseat_operator.policy.usage import Usage, missing_max_wait

# Told of a GPU, and of those of its replicas whose report, grant or problem has changed.
Listener = Callable[[str, list[str]], None]
# A problem can come or go with time alone, and is noticed within this long.
_REVIEW_SECONDS = 2.0


class Fleet:
    def __init__(
        self, platform: Platform, listener: Listener, client: aiohttp.ClientSession, tasks: asyncio.TaskGroup
    ) -> None:
        self.arbiters: dict[str, Arbiter] = {}
        self._platform = platform
        self._listener = listener
        self._client = client
        self._tasks = tasks
        self._links: dict[str, Link] = {}
        self._reports: dict[str, Report] = {}
        self._running: dict[Arbiter | Link, asyncio.Task[None]] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, platform: Platform, listener: Listener) -> AsyncIterator["Fleet"]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector) as client, asyncio.TaskGroup() as tasks:
            fleet = cls(platform, listener, client, tasks)
            reviewing = tasks.create_task(fleet._review())
            yield fleet
            for task in (reviewing, *fleet._running.values()):
                task.cancel()

    def set_gpu(self, gpu: str, capacity: int, eviction: str | None = None) -> None:
        """While there is an `eviction`, which says why, its replicas hold nothing and refuse requests."""
        arbiter = self.arbiters.get(gpu) or self._start_arbiter(gpu, capacity)
        arbiter.capacity, arbiter.eviction = capacity, eviction
        for name in arbiter.states:
            self._links[name].evict(self._eviction(self._links[name].member))
        arbiter.poke()

    def _start_arbiter(self, gpu: str, capacity: int) -> Arbiter:
        arbiter = self.arbiters[gpu] = Arbiter(gpu, capacity, self._platform, peers=self.arbiters)
        self._running[arbiter] = self._tasks.create_task(
            arbiter.run(lambda before: self._written(gpu, before))
        )
        for name, link in self._links.items():
            if gpu in link.member.gpus:
                arbiter.seat(link.member, link.send)
                arbiter.hear(name, self._reports.get(name))
        return arbiter

    def drop_gpu(self, gpu: str) -> None:
        if arbiter := self.arbiters.pop(gpu, None):
            self._running.pop(arbiter).cancel()
            for seat in arbiter.states.values():
                for other in self._arbiters_of(seat.member):
                    other.poke()

    def set_member(self, member: Member) -> None:
        link = self._links.get(member.name)
        if link is None:
            link = self._links[member.name] = Link(
                self._client, member, lambda report: self._hear(member, report)
            )
            self._running[link] = self._tasks.create_task(link.run())
        elif link.member == member:
            return
        link.member = member
        link.send(Patience(member.terms.timeout))
        for arbiter in self._arbiters_of(member):
            sibling = None if member.name in arbiter.states else self._sibling(member)
            arbiter.seat(member, link.send, after=sibling)
            link.evict(self._eviction(member))

    def drop_member(self, name: str) -> None:
        if link := self._links.pop(name, None):
            self._running.pop(link).cancel()
            self._reports.pop(name, None)
            for arbiter in self._arbiters_of(link.member):
                arbiter.unseat(name)

    def member(self, name: str) -> Member | None:
        return self._links[name].member if name in self._links else None

    def report(self, name: str) -> Report | None:
        return self._reports.get(name)

    def trouble(self, name: str) -> Problem | None:
        """Why a replica that answers cannot be used."""
        return self._links[name].trouble if name in self._links else None

    def usage(self, name: str) -> Usage:
        """How busy a replica has been, and how often late. All zero for one that is not seated."""
        member = self.member(name)
        arbiter = self.arbiters.get(member.gpu) if member else None
        return arbiter.usage(name) if arbiter else Usage()

    def resident(self, member: Member, floor: int, overhead: int) -> Resident:
        return Resident(
            member.model or "",
            floor,
            member.terms.always_awake,
            member.name,
            overhead,
            self.usage(member.name),
            multi_gpu=bool(member.others),
        )

    def problem(self, name: str) -> Problem | None:
        """Set while a replica keeps missing its maxWait."""
        member = self.member(name)
        return (
            missing_max_wait(self.usage(name), " and ".join(member.gpus), member.terms.max_wait)
            if member
            else None
        )

    def lease(self, gpu: str) -> Lease | None:
        """None until the GPU has a ledger. A replica started before then would be booked at full capacity."""
        return self.arbiters[gpu].lease if gpu in self.arbiters else None

    def grant(self, gpu: str, name: str) -> int:
        ledger = self._ledger(gpu)
        return ledger.replicas[name].grant if ledger and name in ledger.replicas else 0

    def bookings(self, gpu: str) -> list[Booking]:
        ledger = self._ledger(gpu)
        entries = sorted(ledger.replicas.items()) if ledger else []
        return [Booking(replica=name, bytes=entry.booking) for name, entry in entries]

    def _arbiters_of(self, member: Member) -> list[Arbiter]:
        return [self.arbiters[gpu] for gpu in member.gpus if gpu in self.arbiters]

    def _eviction(self, member: Member) -> str | None:
        return next((each.eviction for each in self._arbiters_of(member) if each.eviction), None)

    def _sibling(self, member: Member) -> ReplicaState | None:
        states = (seat for arbiter in self.arbiters.values() for seat in arbiter.states.values())
        return next((seat for seat in states if member.model and seat.member.model == member.model), None)

    async def _review(self) -> None:
        told: dict[str, Problem | None] = {}
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            before, told = told, {name: self.problem(name) for name in self._links}
            for name, problem in told.items():
                if problem != before.get(name):
                    self._listener(self._links[name].member.gpu, [name])

    def _ledger(self, gpu: str) -> Ledger | None:
        return self.arbiters[gpu].ledger if gpu in self.arbiters else None

    def _hear(self, member: Member, report: Report | None) -> None:
        if report is None:
            self._reports.pop(member.name, None)
        else:
            self._reports[member.name] = report
        for arbiter in self._arbiters_of(member):
            arbiter.hear(member.name, report)
        for gpu in member.gpus:
            self._listener(gpu, [member.name])

    def _written(self, gpu: str, before: Ledger | None) -> None:
        ledger, earlier = self._ledger(gpu), before.replicas if before else {}
        entries = ledger.replicas if ledger else {}
        self._listener(gpu, [name for name, entry in entries.items() if entry != earlier.get(name)])
