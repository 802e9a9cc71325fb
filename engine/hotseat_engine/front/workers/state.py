"""What the front knows about its workers, as one immutable value. `state_machine.py` changes it."""

import enum
from dataclasses import dataclass, field

from hotseat_engine.contract import Footprint, Problem, State
from hotseat_engine.front.workers.fallbacks import combined
from hotseat_engine.front.workers.restarts import Restarts
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.adapters import Slots
from hotseat_shared.sizes import format_size


class WorkerPhase(enum.Enum):
    """Where the workers are in their life. A replica's ranks pass through each phase together."""

    # There are no workers. They start once there is work for them, and a grant that serves.
    ABSENT = enum.auto()
    # The spawner is importing torch, or its children are writing the weight image. Neither needs a grant.
    PREPARING = enum.auto()
    # The spawner is forking them.
    STARTING = enum.auto()
    # They are loading the model, into the least grant that serves.
    LOADING = enum.auto()
    # They have been sent a `Resize`, and have not answered yet.
    RESIZING = enum.auto()
    # They fill a grant, which may be one that leaves them awake, dozing or asleep.
    RUNNING = enum.auto()
    # They have been killed because the grant is too small, the image is written or the slots change. They
    # hold their memory until they are reaped.
    STOPPING = enum.auto()
    # They have been killed because of a fault. They hold their memory until they are reaped.
    CRASHING = enum.auto()
    # They have crashed and are gone, and the next ones may not start yet.
    BACKING_OFF = enum.auto()


@dataclass(frozen=True)
class Refit:
    """Other slots for adapters, and the estimate of the footprint with them. They take new workers."""

    slots: Slots
    footprint: Footprint


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerState:
    """The state of a replica's workers, and what it has learnt from earlier ones.

    `held` is the front's half of the invariant: the workers never map more than it says, and it rises only
    within the grant. The one exception is a first load that measures more than was estimated.
    """

    # Each rank's setup, without the features that fallbacks have turned off.
    setups: list[WorkerSetup]
    # The setup's estimate, until a worker has measured it.
    footprint: Footprint
    # The seconds for which a load may make no progress.
    load_timeout: float

    # It takes effect once the present workers are gone, since `held` rests on their footprint.
    refit: Refit | None = None

    phase: WorkerPhase = WorkerPhase.ABSENT
    grant: int = 0
    has_requests: bool = False
    # The grant that the workers have confirmed, and the largest that they have been told to fill since.
    filled: int = 0
    filling: int = 0

    # True once any worker has loaded the model.
    loaded: bool = False
    # True if workers should start even without requests: for the first load, and after a crash.
    wants_load: bool = True
    # The bytes that each rank's weight image still lacks. No worker starts while there are any.
    unwritten: tuple[int, ...] = ()
    # The weights' checksum, which the next worker must find too.
    checksum: int | None = None
    # True if `footprint` was measured on the paths that the next worker will try first.
    measured: bool = False

    # True once the replica has made progress that it keeps in this turn, or has woken with no requests.
    serving: bool = False
    # True if workers have ended under requests, and taken their KV with them. Only a token then counts as
    # progress, or a long prompt whose every pause stops the workers would never end.
    owes_token: bool = False
    # When the latest wake began, and how long the last complete one took to reach `serving`.
    woken_at: float = 0.0
    wake_seconds: float = 0.0
    copy_rate: float = 0.0

    # Why the workers could not fill their last grant.
    out_of_memory: Problem | None = None
    # False during the pause that follows such a failure, which grows with the count of failures.
    may_grow: bool = True
    growth_failures: int = 0

    restarts: Restarts = field(default_factory=Restarts)
    # Why no worker stays up.
    failure: Problem | None = None
    # The features that were turned off after a crash, latest first.
    fallbacks: tuple[Problem, ...] = ()
    # A feature that the present worker turned off by itself as it loaded.
    own_fallback: Problem | None = None

    @property
    def held(self) -> int:
        """The most that each worker may be holding, including memory that it has only been told to map."""
        return self.footprint.used(max(self.filled, self.filling))

    @property
    def grant_serves(self) -> bool:
        return self.grant >= self.footprint.serving

    @property
    def prepared(self) -> bool:
        """True once all that needs no device has been done. Until then the replica asks for no turn."""
        return self.phase is not WorkerPhase.PREPARING and not any(self.unwritten)

    @property
    def wants_fork(self) -> bool:
        """True if the processes that a `Spawn` has asked for are still wanted."""
        return any(self.unwritten) if self.phase is WorkerPhase.PREPARING else self.grant_serves

    @property
    def progress(self) -> str:
        """What the replica is preparing, for people to read."""
        if self.phase is not WorkerPhase.PREPARING:
            return ""
        total = self.setups[0].image_size * len(self.setups)
        done = total - sum(self.unwritten)
        if 0 < done < total:
            return f"reading the weights, {format_size(done)} of {format_size(total)}"
        return "starting"

    @property
    def awaits_token(self) -> bool:
        """True if a token would change this state. Most steps find it False, and skip the state machine."""
        return not self.serving or self.owes_token or self.restarts.in_a_row > 0

    @property
    def state(self) -> State:
        """The replica's state, as reports and `/health` give it."""
        if self.failure:
            return State.FAILED
        if self.filled and self.phase is not WorkerPhase.CRASHING:
            return self.footprint.state(self.filled)
        if self.held:
            return State.LOADING
        return State.PENDING if self.wants_load else State.STOPPED

    @property
    def problem(self) -> Problem | None:
        """Why the replica has failed, or serves worse than it should."""
        own = [self.own_fallback] if self.own_fallback else []
        return self.failure or self.out_of_memory or combined([*self.fallbacks, *own])
