"""The front as a whole: it joins the grant, the requests and the workers, and reports on them."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable

from hotseat_engine.config.options import Options
from hotseat_engine.contract import DRAINING, PROTOCOL, Demand, Problem, Report, State
from hotseat_engine.errors import Unservable
from hotseat_engine.front.grants.arbiter import ArbiterGrants
from hotseat_engine.front.grants.source import GrantSource, make_report
from hotseat_engine.front.grants.standalone import StandaloneGrants
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.prepare import Prepared, prepare
from hotseat_engine.front.requests.journal import Entry, Journal
from hotseat_engine.front.state_dir import StateDir
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.state import WorkerState
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_engine.front.workers.watchdog import Timeouts
from hotseat_shared.backoff import Backoff
from hotseat_shared.refusal import Refusal

_PREPARE_BACKOFF = Backoff(first=5, longest=300, factor=4)
_REVIEW_SECONDS = 0.25
# A request's demand for KV covers this many tokens beyond those that it has.
_LOOKAHEAD_TOKENS = 256


class Replica:
    """One model's replica, as the HTTP routes and the control port see it.

    It owns the grant source, the journal and, once the model is prepared, the supervisor. Each of the three
    has one way in: `_on_grant`, `_on_requests` and `_on_workers`. All of those end by waking whoever waits
    in `until`, which is how the control port learns that it has a new `report` to send. Read
    `grants/source.py` and `workers/state_machine.py` next.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.managed = options.control_port is not None
        self.metrics = Metrics(options.names[0])
        self.journal = Journal(self._on_requests)
        self.prepared: Prepared | None = None
        self._supervisor: Supervisor | None = None
        self._waiters: set[asyncio.Event] = set()
        self._prepare_error: Problem | None = None
        self._progress = "reading the model"
        self._drain_expired = False
        self._awake = False
        self._not_awake_since = time.monotonic()
        state_dir = StateDir(options.state_dir)
        self._image_fds = [state_dir.unnamed_file() for _ in range(options.tensor_parallel_size)]
        self.grants = self._choose_grant_source(state_dir)

    def _choose_grant_source(self, state_dir: StateDir) -> GrantSource:
        options = self.options
        if self.managed:
            workers_lock = state_dir.outlast_predecessors()
            return ArbiterGrants(options.names[0], options.tensor_parallel_size, workers_lock, self._on_grant)
        return StandaloneGrants(options, state_dir, self.journal, self.until, self._on_grant)

    # The replica's life.

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `Unservable` if the grant source gives up on the model."""
        prepared = await self._prepare()
        self.prepared, self._prepare_error, self._progress = prepared, None, ""
        timeouts = Timeouts(self.options.step_timeout, self.options.load_patience)
        with self.grants.open(prepared.devices, prepared.setup.largest_grant) as locks:
            spawner = Spawner(
                [*self._image_fds, *locks],
                prepared.setup.vocabulary_fd,
                ranks=len(prepared.setups),
                timeout=timeouts.load,
            )
            self._supervisor = Supervisor(
                prepared.setups,
                self.journal,
                self.metrics,
                spawner=spawner,
                timeouts=timeouts,
                on_state=self._on_workers,
            )
            with contextlib.closing(spawner):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._supervisor.run())
                    tasks.create_task(self._review_requests())
                    await self.grants.start(self._supervisor)

    def give_up(self) -> None:
        """Refuses all requests, since the drain has run out of time. A gateway takes them elsewhere."""
        self._drain_expired = True
        self._refuse_if_closed()
        self._wake_waiters()

    async def _prepare(self) -> Prepared:
        loop = asyncio.get_running_loop()

        def progress(text: str) -> None:
            loop.call_soon_threadsafe(self._set_progress, text)

        pauses = map(_PREPARE_BACKOFF.delay, itertools.count(1))
        while True:
            try:
                return await asyncio.to_thread(prepare, self.options, self._image_fds, progress)
            except Unservable as error:
                self.grants.tolerate(error)
                self._prepare_error = error.problem
                self._set_progress("")
                await asyncio.sleep(next(pauses))

    def _set_progress(self, text: str) -> None:
        self._progress = text
        self._wake_waiters()

    # The three ways in.

    def _on_grant(self, grant: int) -> None:
        """The grant source has changed the grant, or its terms."""
        if self._supervisor:
            self._supervisor.set_grant(grant)
        self._refuse_if_closed()
        self._wake_waiters()

    def _on_workers(self, workers: WorkerState) -> None:
        """A worker's message, its death or a timer has changed the workers' state.

        The state machine has already followed the grant that it had. The source may now change that grant.
        """
        assert self._supervisor is not None
        self._supervisor.set_grant(self.grants.settle())
        self._record_swap(awake=workers.state == State.AWAKE)
        self._refuse_if_closed()
        self._wake_waiters()

    def _on_requests(self) -> None:
        """The journal has opened a request, or closed some."""
        if self._supervisor:
            self._supervisor.set_demand(has_requests=bool(self.journal.entries))
        if self.journal.entries and self._refusal():
            # A request has slipped in since `ready`. The journal is calling, so it is changed afterwards.
            asyncio.get_running_loop().call_soon(self._refuse_if_closed)
        self._wake_waiters()

    def _record_swap(self, *, awake: bool) -> None:
        if awake != self._awake:
            waits = [self._waited(entry) for entry in self.journal.entries.values()] if awake else []
            self.metrics.swapped(awake=awake, waits=waits)
            self._awake, self._not_awake_since = awake, time.monotonic()

    # The way out.

    def _wake_waiters(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Waits for a condition on the replica's state. It is checked again after every change."""
        waiter = asyncio.Event()
        self._waiters.add(waiter)
        try:
            while not condition():
                await waiter.wait()
                waiter.clear()
        finally:
            self._waiters.discard(waiter)

    def report(self) -> Report:
        if self._supervisor:
            workers = self._supervisor.workers
            return make_report(self.grants, workers, self._demand(workers), self.problem)
        return Report(
            protocol=PROTOCOL,
            incarnation=self.grants.incarnation,
            state=self.state,
            holdings=self.grants.holdings(0),
            progress=self._progress,
            problem=self.problem,
        )

    @property
    def state(self) -> State:
        if self._supervisor:
            return self._supervisor.workers.state
        return State.FAILED if self._prepare_error else State.PENDING

    @property
    def problem(self) -> Problem | None:
        own = self._supervisor.workers.problem if self._supervisor else self._prepare_error
        return self.grants.problem or own or (self.prepared.problem if self.prepared else None)

    @property
    def held(self) -> int:
        return self._supervisor.workers.held if self._supervisor else 0

    @property
    def grant(self) -> int:
        return self.grants.grant

    def _demand(self, workers: WorkerState) -> Demand:
        entries, footprint = self.journal.entries.values(), workers.footprint
        batch = itertools.islice(entries, footprint.max_num_seqs)
        # Each request also holds a partly filled block, and the blocks of its recurrent state.
        extra = (1 + footprint.state_blocks) * footprint.block_size
        tokens = sum(min(entry.length + _LOOKAHEAD_TOKENS, entry.request.limit) + extra for entry in batch)
        return Demand(
            requests=len(entries),
            # This is rounded up to a power of two, so that a growing batch seldom asks again.
            tokens=1 << (tokens - 1).bit_length() if tokens else 0,
            load=workers.wants_load,
            waited=self._waited(next(iter(entries))) if entries else 0.0,
        )

    def _waited(self, entry: Entry) -> float:
        """The seconds for which a request has now been without the device."""
        return 0.0 if self._awake else time.monotonic() - max(entry.arrived, self._not_awake_since)

    # Admitting and refusing requests.

    async def ready(self) -> Prepared:
        """Holds a request until the model is prepared. Raises a `Refusal` if the replica takes none."""
        try:
            async with asyncio.timeout(self.grants.patience):
                await self.until(lambda: self.prepared is not None or self._refusal() is not None)
        except TimeoutError:
            raise self._timed_out() from None
        if (refusal := self._refusal()) or self.prepared is None:
            raise refusal or self._timed_out()
        return self.prepared

    async def _review_requests(self) -> None:
        """Every 250 ms, times out waiting requests and refreshes the demand for KV, which tokens raise."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            entries = self.journal.entries.values()
            late = itertools.takewhile(lambda entry: self._waited(entry) > self.grants.patience, entries)
            self.journal.refuse(list(late), self._timed_out())
            if entries:
                self._refuse_if_closed()
                self._wake_waiters()

    def _refuse_if_closed(self) -> None:
        if self.journal.entries and (refusal := self._refusal()):
            self.journal.refuse(list(self.journal.entries.values()), refusal)

    def _refusal(self) -> Refusal | None:
        """Why the replica is closed to all requests just now, or None if it is open."""
        name = self.options.names[0]
        if self._drain_expired:
            return Refusal(503, f"this replica of model {name} is shutting down", code=DRAINING)
        if refusal := self.grants.refusal:
            return refusal
        if self.state != State.FAILED or self.problem is None:
            return None
        if self._supervisor and self.grants.awaits_cordon(self._supervisor.workers):
            return None
        return Refusal(503, f"model {name} has failed: {self.problem.message}", code="model_failed")

    def _timed_out(self) -> Refusal:
        message = f"model {self.options.names[0]} did not get its device within {self.grants.patience:g} s"
        return Refusal(503, message, code="timeout")
