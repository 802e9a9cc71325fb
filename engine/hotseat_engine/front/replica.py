"""The front as a whole: it joins the grant, the requests and the workers, and reports on them."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from hotseat_engine.config.options import Options
from hotseat_engine.contract import (
    ADAPTER_FAILED,
    DRAINING,
    PROTOCOL,
    Demand,
    Footprint,
    Problem,
    Report,
    State,
    demand_of,
    token_digest,
)
from hotseat_engine.errors import Unservable
from hotseat_engine.front.adapters.registry import AdapterRegistry
from hotseat_engine.front.adapters.store import AdapterStore
from hotseat_engine.front.grants.arbiter import ArbiterGrants
from hotseat_engine.front.grants.source import GrantSource, make_report
from hotseat_engine.front.grants.standalone import StandaloneGrants
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.prepare import Prepared, prepare
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.front.requests.standing import request_standing
from hotseat_engine.front.requests.validation import Body, ModelRequest, served_name
from hotseat_engine.front.requests.waits import Waits
from hotseat_engine.front.state_dir import StateDir
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.state import Refit, WorkerState
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_engine.front.workers.watchdog import Timeouts
from hotseat_engine.ipc.messages import Standing, StoredAdapter
from hotseat_engine.models.adapters import Slots
from hotseat_shared.backoff import Backoff
from hotseat_shared.http.refusal import Refusal
from hotseat_shared.tracing import Tracer

_PREPARE_BACKOFF = Backoff(first=5, longest=300, factor=4)
_REVIEW_SECONDS = 0.25
_DIAL_SECONDS = 2.0


class Replica:
    """One model's replica, as the HTTP routes and the control port see it.

    It owns the grant source, the journal, the adapters and, once the model is prepared, the supervisor. Each
    has one way in: `_on_grant`, `_on_requests`, `_on_refit` and `_on_workers`. All of those end by waking
    whoever waits in `until`, which is how the control port learns that it has a new `report` to send. Read
    `grants/source.py` and `workers/state_machine.py` next.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.managed = options.control_port is not None
        self.metrics = Metrics(options.names[0])
        self.tracer = Tracer(options.otlp_traces_endpoint, "hotseat-engine")
        self.journal = Journal(self._on_requests)
        self.prepared: Prepared | None = None
        self._supervisor: Supervisor | None = None
        self._waiters: set[asyncio.Event] = set()
        self._prepare_error: Problem | None = None
        self._progress = "reading the model"
        self._drain_expired = False
        self._waits = Waits(asleep_since=time.monotonic(), no_turn_since=time.monotonic())
        state_dir = StateDir(options.state_dir)
        self._image_fds = [state_dir.unnamed_file() for _ in range(options.tensor_parallel_size)]
        store = AdapterStore(state_dir.unnamed_file())
        self.adapters = AdapterRegistry(options, store, self._wake_waiters, self._on_refit)
        self.grants = self._choose_grant_source(state_dir)

    def _choose_grant_source(self, state_dir: StateDir) -> GrantSource:
        options = self.options
        if self.managed:
            workers_lock = state_dir.wait_for_earlier_engine()
            return ArbiterGrants(options.names[0], options.tensor_parallel_size, workers_lock, self._on_grant)
        return StandaloneGrants(options, state_dir, self.journal, self.until, self._on_grant)

    # The replica's life.

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `Unservable` if the grant source gives up on the model."""
        self.prepared, self._prepare_error = await self._prepare(), None
        await self._load_adapters_of_flags(self.prepared)
        prepared, self._progress = self.prepared, ""
        timeouts = Timeouts(self.options.step_timeout, self.options.load_patience)
        with self.grants.open(prepared.devices, prepared.setup.largest_grant) as locks:
            spawner = Spawner(
                [*prepared.image_fds, *self.adapters.store.fds, *locks],
                prepared.setup.vocabulary_fd,
                ranks=len(prepared.setups),
                timeout=timeouts.load,
                kind=prepared.devices[0].kind,
            )
            self._supervisor = Supervisor(
                prepared.setups,
                self.journal,
                self.metrics,
                spawner=spawner,
                timeouts=timeouts,
                on_state=self._on_workers,
            )
            # Requests may have come while the adapters loaded.
            self._on_requests()
            with contextlib.closing(spawner):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._supervisor.run())
                    tasks.create_task(self._review_requests())
                    await self.grants.start(self._supervisor)

    def begin_drain(self) -> None:
        """Sends back the deferred lines that have not begun, since they might wait for the whole drain."""
        lines = [entry for entry in self.journal.deferred.values() if not entry.begun]
        self.journal.refuse(lines, self._shutting_down())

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

    async def _load_adapters_of_flags(self, prepared: Prepared) -> None:
        """Waits for their first attempts, so that the first workers have slots that fit them."""
        await self.adapters.start(prepared.setups)
        if names := [adapter.name for adapter in self.options.lora_modules]:
            self._set_progress("reading the adapters")
            await self.until(lambda: not any(map(self.adapters.is_loading, names)))

    def _set_progress(self, text: str) -> None:
        self._progress = text
        self._wake_waiters()

    # The ways in.

    def _on_grant(self, grant: int) -> None:
        """The grant source has changed the grant, or its terms."""
        if self._supervisor:
            self._supervisor.set_grant(grant)
            self._supervisor.limit_steps(self.grants.step_seconds)
        self._refuse_if_closed()
        self._wake_waiters()

    def _on_workers(self, workers: WorkerState) -> None:
        """A worker's message, its death or a timer has changed the workers' state.

        The state machine has already followed the grant that it had. The source may now change that grant.
        """
        assert self._supervisor is not None
        self._supervisor.set_grant(self.grants.settle())
        self._follow_turn(workers)
        self._refuse_if_closed()
        self._wake_waiters()

    def _on_requests(self) -> None:
        """The journal has opened a request or closed some, or one needs more KV."""
        if self._supervisor:
            self._supervisor.set_demand(has_requests=bool(self.journal.entries))
            self._follow_turn(self._supervisor.workers)
        if self.journal.entries and self._refusal():
            # A request has slipped in since `ready`. The journal is calling, so it is changed afterwards.
            asyncio.get_running_loop().call_soon(self._refuse_if_closed)
        self._wake_waiters()

    def _on_refit(self, slots: Slots, footprint: Footprint) -> None:
        """The adapters need other slots. The open requests will resume on the workers that have them."""
        assert self.prepared is not None
        setups = [replace(setup, slots=slots, footprint=footprint) for setup in self.prepared.setups]
        self.prepared = dataclasses.replace(self.prepared, setups=setups)
        if self._supervisor:
            self._supervisor.refit(Refit(slots, footprint))
        self.journal.shorten(footprint.max_model_len)

    def _follow_turn(self, workers: WorkerState) -> None:
        """Brings the waits up to date, and counts a swap if there has been one."""
        before, journal, now = self._waits, self.journal, time.monotonic()
        filled = workers.filled if workers.state == State.AWAKE else 0
        self._waits = before.after(workers.footprint, filled, journal.pressing, now)
        if self._waits.awake != before.awake:
            self.metrics.swapped(awake=self._waits.awake)
        if self._waits.has_turn and not before.has_turn:
            self.metrics.waited([before.for_turn(entry, now) for entry in journal.interactive.values()])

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
            workers, pace = self._supervisor.workers, self._supervisor.pace
            return replace(
                make_report(self.grants, workers, self._demand(workers), self.problem),
                serving=workers.serving and self._waits.has_turn,
                prefill_rate=pace.prefill_rate,
                step_seconds=pace.step_seconds,
                adapters=self.adapters.reports,
            )
        return Report(
            protocol=PROTOCOL,
            incarnation=self.grants.incarnation,
            state=self.state,
            holdings=self.grants.holdings(0),
            progress=self._progress,
            problem=self.problem,
            adapters=self.adapters.reports,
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
        journal = self.journal
        first = next(iter(journal.pressing), None)
        waited = self._waits.for_turn(first, time.monotonic()) if first else 0.0
        kinds = journal.interactive.values(), journal.due.values(), journal.deferred.values()
        return demand_of(workers.footprint, *kinds, load=workers.wants_load, waited=waited)

    # Admitting and refusing requests.

    def standing(self, body: Body) -> Standing:
        """The standing of the request that this task serves, with the priority in its body."""
        if isinstance(body, ModelRequest) and self.options.scheduling_policy == "priority":
            return replace(request_standing.get(), priority=body.priority)
        return request_standing.get()

    async def trusts(self, token: str) -> bool:
        """Whether this is a gateway's token. A new engine may get requests just before the arbiter dials."""
        if not isinstance(grants := self.grants, ArbiterGrants):
            return False
        if grants.trusted is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DIAL_SECONDS):
                    await self.until(lambda: grants.trusted is not None)
        return token_digest(token) in (grants.trusted or ())

    async def ready(self) -> Prepared:
        """Holds a request until the model is prepared. Raises a `Refusal` if the replica takes none."""
        await self._hold(lambda: self.prepared is not None, self._timed_out)
        assert self.prepared is not None
        return self.prepared

    async def served_name(self, asked: str | None) -> str:
        """The name that the response states. It refuses an unknown name, and an adapter that has failed."""
        adapters, names = self.adapters, self.options.names
        if not asked or asked in names:
            return served_name(asked, names)
        if not adapters.complete and asked not in adapters.listed:
            await self._hold(lambda: adapters.complete, self._timed_out)
        if (listed := adapters.listed.get(asked)) is None:
            return served_name(asked, [*names, *adapters.listed])
        if problem := listed.problem:
            raise Refusal(
                503, problem.message, param="model", code=ADAPTER_FAILED, lasting=not problem.transient
            )
        return asked

    async def adapter(self, name: str) -> StoredAdapter | None:
        """Holds a request until the adapter of this name is ready. The model's own names have none."""
        if name in self.options.names:
            return None

        def too_slow() -> Refusal:
            return Refusal(
                503, f"adapter {name} did not load within {self.grants.patience:g} s", code="timeout"
            )

        await self._hold(lambda: not self.adapters.is_loading(name), too_slow)
        stored = self.adapters.listed[await self.served_name(name)].stored
        assert stored is not None
        await self.adapters.store.read_ahead(stored, self.options.tensor_parallel_size)
        return stored

    async def _hold(self, condition: Callable[[], bool], too_slow: Callable[[], Refusal]) -> None:
        """Holds a request until the condition is true. Raises a `Refusal` if the replica takes none."""
        deferred = max((request_standing.get().due or 0.0) - time.monotonic(), 0.0)
        try:
            async with asyncio.timeout(deferred + self.grants.patience):
                await self.until(lambda: condition() or self._refusal() is not None)
        except TimeoutError:
            raise too_slow() from None
        if refusal := self._refusal():
            raise refusal

    async def _review_requests(self) -> None:
        """Times out waiting requests, and refreshes the demand, which tokens and due lines raise."""
        journal = self.journal
        while True:
            await self.until(lambda: bool(journal.entries))
            await asyncio.sleep(_REVIEW_SECONDS)
            journal.promote(now := time.monotonic())
            for entries in (journal.interactive, journal.due):
                late = self._waits.longer_than(self.grants.patience, entries.values(), now)
                journal.refuse(late, self._timed_out())
            self._refuse_if_closed()
            self._wake_waiters()

    def _refuse_if_closed(self) -> None:
        if self.journal.entries and (refusal := self._refusal()):
            self.journal.refuse(list(self.journal.entries.values()), refusal)

    def _refusal(self) -> Refusal | None:
        """Why the replica is closed to all requests just now, or None if it is open."""
        name = self.options.names[0]
        if self._drain_expired:
            return self._shutting_down()
        if refusal := self.grants.refusal:
            return refusal
        if self.state != State.FAILED or self.problem is None:
            return None
        if self._supervisor and self.grants.awaits_cordon(self._supervisor.workers):
            return None
        message = f"model {name} has failed: {self.problem.message}"
        return Refusal(503, message, code="model_failed", lasting=not self.problem.transient)

    def _shutting_down(self) -> Refusal:
        return Refusal(503, f"this replica of model {self.options.names[0]} is shutting down", code=DRAINING)

    def _timed_out(self) -> Refusal:
        message = f"model {self.options.names[0]} did not get its device within {self.grants.patience:g} s"
        return Refusal(503, message, code="timeout")
