"""The front's state as a whole: its grant, its requests and its worker, and the report made of them."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable

from hotseat_engine.config.options import Options
from hotseat_engine.contract import (
    DRAINING,
    PROTOCOL,
    Attach,
    Demand,
    Evict,
    Grant,
    Order,
    Patience,
    Problem,
    Report,
    State,
)
from hotseat_engine.errors import Unservable
from hotseat_engine.front.grants.fence import Fence
from hotseat_engine.front.grants.local_grant import LocalGrant
from hotseat_engine.front.grants.sleep import SleepController
from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.prepare import Prepared, prepare
from hotseat_engine.front.requests.journal import Entry, Journal
from hotseat_engine.front.state_dir import StateDir
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_engine.front.workers.watchdog import Timeouts
from hotseat_shared.refusal import Refusal

log = logging.getLogger(__name__)

_PREPARE_BACKOFF_SECONDS = (5, 15, 60, 300)
_REVIEW_SECONDS = 0.25


class Replica:
    """With a control port it obeys an arbiter. Run alone, it grants itself its share of the device."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.managed = options.control_port is not None
        self.metrics = Metrics(options.names[0])
        self.journal = Journal(self._changed)
        # Each is called whenever the report may have changed.
        self.listeners: set[Callable[[], None]] = set()
        self.prepared: Prepared | None = None
        # Set once an engine that runs alone has its device.
        self.standalone: SleepController | None = None
        self._fence = Fence(options.tensor_parallel_size)
        self._supervisor: Supervisor | None = None
        self._unprepared: Problem | None = None
        self._progress = "reading the model"
        self._out_of_time = False
        self._patience = 600.0
        self._eviction: str | None = None
        self._last_awake = time.monotonic()
        self._was_awake = False
        self._state_dir = state_dir = StateDir(options.state_dir)
        self._images = [state_dir.unnamed_file() for _ in range(options.tensor_parallel_size)]
        self._inherited = [*self._images, *([state_dir.outlast_predecessors()] if self.managed else [])]

    @property
    def state(self) -> State:
        if self._supervisor:
            return self._supervisor.state
        return State.FAILED if self._unprepared else State.PENDING

    @property
    def problem(self) -> Problem | None:
        lack = self.standalone.lack if self.standalone else None
        problem = lack or (self._supervisor.problem if self._supervisor else self._unprepared)
        return problem or (self.prepared.problem if self.prepared else None)

    @property
    def held(self) -> int:
        return self._supervisor.held if self._supervisor else 0

    @property
    def grant(self) -> int:
        return self.standalone.local_grant.grant if self.standalone else self._fence.grant

    async def run(self) -> None:
        """Runs until cancelled. Alone, it raises `Unservable` for a model that cannot start."""
        prepared = await self._prepare()
        self.prepared, self._unprepared, self._progress = prepared, None, ""
        shares = None if self.managed else self._state_dir.shares(prepared, self.options)
        timeouts = Timeouts(self.options.step_timeout, self.options.load_patience)
        spawner = Spawner(
            [*self._inherited, *(shares.descriptors if shares else [])],
            prepared.setup.vocabulary_fd,
            ranks=len(prepared.setups),
            timeout=timeouts.load,
        )
        self._supervisor = supervisor = Supervisor(
            prepared.setups,
            self.journal,
            self.metrics,
            spawner=spawner,
            timeouts=timeouts,
            changed=self._changed,
        )
        if shares:
            local_grant = LocalGrant(shares, prepared.setup.largest_grant, supervisor, self._changed)
            self.standalone = SleepController(self.options, local_grant, supervisor, self.journal, self.until)
        self._changed()
        with shares or contextlib.nullcontext(), contextlib.closing(spawner):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(supervisor.run())
                tasks.create_task(self._review_requests())
                if self.standalone:
                    await self.standalone.start()

    def obey(self, order: Order) -> None:
        match order:
            case Attach():
                self._fence.attach(order)
            case Grant():
                self._fence.accept(order)
            case Patience(seconds):
                self._patience = seconds
            case Evict(why):
                self._eviction = why
        self._changed()

    def give_up(self) -> None:
        """The drain has run out of time. A gateway takes what is refused now to another replica."""
        self._out_of_time = True
        self._changed()

    async def ready(self) -> Prepared:
        """Holds a request until its prompt can be read. Refuses it if the model has failed."""
        await self._patiently(lambda: self.prepared is not None)
        if (refusal := self._refusal()) or self.prepared is None:
            raise refusal or self._timed_out()
        return self.prepared

    async def until(self, condition: Callable[[], bool]) -> None:
        changed = asyncio.Event()
        self.listeners.add(changed.set)
        try:
            while not condition():
                await changed.wait()
                changed.clear()
        finally:
            self.listeners.discard(changed.set)

    def report(self) -> Report:
        supervisor = self._supervisor
        return Report(
            protocol=PROTOCOL,
            incarnation=self._fence.incarnation,
            state=self.state,
            holdings=self._fence.holdings(self.held),
            demand=self._demand(supervisor) if supervisor else Demand(),
            footprint=supervisor.footprint if supervisor else None,
            loaded=bool(supervisor and supervisor.loaded),
            progress=self._progress,
            problem=self.problem,
            serving=bool(supervisor and supervisor.serving),
            wake_seconds=supervisor.wake_seconds if supervisor else 0.0,
            copy_rate=supervisor.copy_rate if supervisor else 0.0,
            crashes=supervisor.restarts.crashes if supervisor else (),
        )

    async def _prepare(self) -> Prepared:
        loop = asyncio.get_running_loop()

        def progress(text: str) -> None:
            loop.call_soon_threadsafe(self._note_progress, text)

        pauses = itertools.chain(_PREPARE_BACKOFF_SECONDS, itertools.repeat(_PREPARE_BACKOFF_SECONDS[-1]))
        while True:
            try:
                return await asyncio.to_thread(prepare, self.options, self._images, progress)
            except Unservable as error:
                if not self.managed:
                    raise
                # Staying up, it can tell the arbiter why, and its Pod does not crash in a loop.
                log.error("%s", error)
                self._unprepared = error.problem
                self._note_progress("")
                await asyncio.sleep(next(pauses))

    def _note_progress(self, text: str) -> None:
        self._progress = text
        self._changed()

    def _changed(self) -> None:
        if self.standalone:
            self.standalone.local_grant.settle()
        if self._supervisor:
            self._supervisor.follow(self.grant)
        if self._was_awake:
            self._last_awake = time.monotonic()
        if (awake := self.state == State.AWAKE) != self._was_awake:
            self.metrics.swapped(
                awake=awake, waits=list(map(self._waited, self.journal.entries.values())) if awake else []
            )
            self._was_awake = awake
        if self.journal.entries and (refusal := self._refusal()):
            self.journal.refuse(list(self.journal.entries.values()), refusal)
        for listener in self.listeners:
            listener()

    def _demand(self, supervisor: Supervisor) -> Demand:
        entries, footprint = self.journal.entries.values(), supervisor.footprint
        batch = itertools.islice(entries, footprint.max_num_seqs)
        besides = (1 + footprint.state_blocks) * footprint.block_size
        tokens = sum(min(entry.length + 256, entry.order.limit) + besides for entry in batch)
        return Demand(
            requests=len(entries),
            # In powers of two, so that a growing batch seldom asks again.
            tokens=1 << (tokens - 1).bit_length() if tokens else 0,
            load=supervisor.wants_load,
            waited=self._waited(next(iter(entries))) if entries else 0.0,
        )

    def _waited(self, entry: Entry) -> float:
        return 0.0 if self._was_awake else time.monotonic() - max(entry.arrived, self._last_awake)

    async def _review_requests(self) -> None:
        """Time alone makes them late, and their tokens raise the demand for KV."""
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            entries = self.journal.entries.values()
            late = itertools.takewhile(lambda entry: self._waited(entry) > self._patience, entries)
            self.journal.refuse(list(late), self._timed_out())
            if entries:
                self._changed()

    async def _patiently(self, condition: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await self.until(lambda: condition() or self._refusal() is not None)
        except TimeoutError:
            raise self._timed_out() from None

    def _timed_out(self) -> Refusal:
        message = f"model {self.options.names[0]} did not get its device within {self._patience:g} s"
        return Refusal(503, message, code="timeout")

    def _refusal(self) -> Refusal | None:
        """Why it takes no request at all just now."""
        name = self.options.names[0]
        if self._out_of_time:
            return Refusal(503, f"this replica of model {name} is shutting down", code=DRAINING)
        if self._eviction:
            return Refusal(503, f"model {name} cannot be served here. {self._eviction}", code=DRAINING)
        if self.standalone and self.standalone.refusal:
            return self.standalone.refusal
        # If its GPU is to blame, a cordon is on the way, and then a gateway takes these requests elsewhere.
        awaits_cordon = self.managed and self._supervisor and self._supervisor.restarts.suspects_gpu
        if self.state == State.FAILED and self.problem and not awaits_cordon:
            return Refusal(503, f"model {name} has failed: {self.problem.message}", code="model_failed")
        return None
