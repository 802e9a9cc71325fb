"""The workers' life as a pure function: `transition` maps a state and an event to a state and commands.

    PREPARING ◀─▶ ABSENT ─▶ STARTING ─▶ LOADING ─▶ RESIZING ◀─▶ RUNNING
                    ▲                      └──────────┼────────────┘
                    ├─────────── STOPPING ◀───────────┤ the grant is too small, or a refit is due
                    └─ BACKING_OFF ◀─ CRASHING ◀──────┘ a fault

The processes that write the weight image leave PREPARING as workers leave LOADING: by STOPPING once it is
whole, or by CRASHING. A start that finds no spawner goes back to PREPARING. One whose grant falls before the
fork, and a crash that a request explains, lead straight to ABSENT. A fork that fails leads to BACKING_OFF.
`supervisor.py` feeds in the events and carries out the commands.
"""

import logging
from dataclasses import dataclass, replace

import msgspec

from hotseat_engine.contract import OUT_OF_MEMORY, Crash, Problem, State
from hotseat_engine.front.workers.fallbacks import Fallback, fallback_after
from hotseat_engine.front.workers.state import Refit, WorkerPhase, WorkerState
from hotseat_engine.front.workers.watchdog import STUCK
from hotseat_engine.ipc.heartbeat import Heartbeat, Phase
from hotseat_engine.ipc.messages import WRONG_NUMBERS, ImageProgress, Loaded, Resize, Resized
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_shared.backoff import Backoff
from hotseat_shared.sizes import format_size

# KV grows by this many chunks at a time, so that neither a step nor a shrink waits for all of a large grant.
_GROWTH_CHUNKS = 32
_GROWTH_BACKOFF = Backoff(first=1, longest=60)


@dataclass(frozen=True)
class Granted:
    """The grant source has set the grant."""

    grant: int


@dataclass(frozen=True)
class DemandChanged:
    """The journal has got its first request, or lost its last."""

    has_requests: bool


@dataclass(frozen=True)
class ImageMissing:
    """There is no weight image, as at a front's start."""


@dataclass(frozen=True)
class SleepLevelChosen:
    """A sleep has asked for this level, which holds for an image that is made anew too."""

    level: int


@dataclass(frozen=True)
class SpawnerMissing:
    """The spawner has ended, or has yet to import torch."""


@dataclass(frozen=True)
class Forked:
    """Every rank's process exists."""


@dataclass(frozen=True)
class TokenMade:
    """A step has made a token, or a text's result. This is sent only while the state `awaits_token`."""


@dataclass(frozen=True)
class ChunkKept:
    """A step has computed a part of a prompt that a pause would keep. It is sent only before `serving`."""


@dataclass(frozen=True)
class Faulted:
    """A worker has died, has reported an error or is stuck. `rank` is None if it could be any."""

    fault: Problem
    rank: int | None


@dataclass(frozen=True)
class Exited:
    """Every worker has been reaped, or none was forked, and nothing went wrong."""


@dataclass(frozen=True)
class Crashed:
    """Every worker has been reaped after a fault."""

    fault: Problem
    # What the workers were doing, and the record of it for the report.
    heartbeat: Heartbeat
    crash: Crash
    # True if a request may have caused it, so that it does not count against the replica.
    request_suspected: bool


@dataclass(frozen=True)
class RestartDue:
    """The pause after a crash is over."""


@dataclass(frozen=True)
class GrowthDue:
    """The pause after a failure to grow is over."""


# `ImageProgress` is any rank's own message, and `Loaded` and `Resized` are rank 0's.
Event = (
    Granted
    | DemandChanged
    | ImageMissing
    | SleepLevelChosen
    | Refit
    | SpawnerMissing
    | Forked
    | ImageProgress
    | Loaded
    | Resized
    | TokenMade
    | ChunkKept
    | Faulted
    | Exited
    | Crashed
    | RestartDue
    | GrowthDue
)


@dataclass(frozen=True)
class Spawn:
    """Fork a process for each rank. `Forked` follows if that works, and `Exited` or `Crashed` in the end."""


@dataclass(frozen=True)
class WriteImages:
    """Have each rank's process write its weight image."""

    setups: list[WorkerSetup]


@dataclass(frozen=True)
class LoadModel:
    """Send each rank its setup."""

    setups: list[WorkerSetup]


@dataclass(frozen=True)
class ConnectJournal:
    """Send the open requests to the workers, and new ones as they come."""


@dataclass(frozen=True)
class Kill:
    """Kill every rank."""

    fault: Problem | None = None
    rank: int | None = None


@dataclass(frozen=True)
class StartTimer:
    seconds: float
    event: RestartDue | GrowthDue


@dataclass(frozen=True)
class RecordWake:
    seconds: float


@dataclass(frozen=True)
class Log:
    level: int
    message: str


# A `Resize` goes to rank 0 as it is.
Command = Spawn | WriteImages | LoadModel | ConnectJournal | Resize | Kill | StartTimer | RecordWake | Log
Transition = tuple[WorkerState, list[Command]]


def transition(state: WorkerState, event: Event, now: float) -> Transition:
    """Takes in the event, and then takes the workers' next step toward the grant."""
    state, reactions = _take_in(state, event, now)
    state, moves = _follow_grant(_refitted(state), now)
    return state, reactions + moves


def _take_in(state: WorkerState, event: Event, now: float) -> Transition:
    match event:
        case Granted(grant):
            wakes = state.grant < state.footprint.serving <= grant
            return replace(state, grant=grant, woken_at=now if wakes else state.woken_at), []
        case DemandChanged(has_requests):
            return replace(state, has_requests=has_requests), []
        case ImageMissing():
            return _without_image(state), []
        case SleepLevelChosen(level):
            setups = [msgspec.structs.replace(setup, sleep_level=level) for setup in state.setups]
            return replace(state, setups=setups), []
        case Refit():
            return replace(state, refit=event), []
        case SpawnerMissing():
            return replace(state, phase=WorkerPhase.PREPARING, filling=0), []
        case Forked():
            return (state, [WriteImages(state.setups)]) if any(state.unwritten) else _load(state)
        case ImageProgress(rank, unwritten):
            return _image_progress(state, rank, unwritten)
        case Loaded():
            return _loaded(state, event)
        case Resized():
            return _resized(state, event, now)
        case TokenMade():
            restarts = replace(state.restarts, in_a_row=0)
            return _begin_serving(replace(state, restarts=restarts, owes_token=False), now)
        case ChunkKept():
            return (state, []) if state.owes_token else _begin_serving(state, now)
        case Faulted(fault, rank):
            return _kill_for(state, fault, rank)
        case Exited():
            return _without_workers(state), []
        case Crashed():
            return _crashed(_without_workers(state), event, now)
        case RestartDue():
            return replace(state, phase=WorkerPhase.ABSENT, wants_load=True), []
        case GrowthDue():
            return replace(state, may_grow=True), []


def _follow_grant(state: WorkerState, now: float) -> Transition:
    """Starts, stops or resizes the workers. Only one resize is in flight at a time."""
    grant, footprint = state.grant, state.footprint
    match state.phase:
        case WorkerPhase.ABSENT if any(state.unwritten):
            return replace(state, phase=WorkerPhase.PREPARING), [Spawn()]
        case WorkerPhase.ABSENT if (state.wants_load or state.has_requests) and state.grant_serves:
            starting = replace(state, phase=WorkerPhase.STARTING, filling=footprint.serving, woken_at=now)
            return starting, [Spawn()]
        case WorkerPhase.LOADING | WorkerPhase.RESIZING | WorkerPhase.RUNNING if state.refit:
            return replace(state, phase=WorkerPhase.STOPPING, wants_load=True), [Kill()]
        # A load cannot shrink, and a loaded worker cannot shrink below its overhead.
        case WorkerPhase.LOADING if not state.grant_serves:
            return replace(state, phase=WorkerPhase.STOPPING), [Kill()]
        case WorkerPhase.RESIZING | WorkerPhase.RUNNING if grant < footprint.overhead:
            return replace(state, phase=WorkerPhase.STOPPING), [Kill()]
        case WorkerPhase.RUNNING if grant < state.filled or (grant > state.filled and state.may_grow):
            return _resize(state)
    return state, []


def _refitted(state: WorkerState) -> WorkerState:
    """Applies a refit that is due, if there are no workers. The weight image stays as it is."""
    refit = state.refit
    if not refit or state.phase not in (WorkerPhase.ABSENT, WorkerPhase.PREPARING, WorkerPhase.BACKING_OFF):
        return state
    changes = {"slots": refit.slots, "footprint": refit.footprint}
    setups = [msgspec.structs.replace(setup, **changes) for setup in state.setups]
    return replace(state, setups=setups, footprint=refit.footprint, measured=False, refit=None)


def _without_image(state: WorkerState) -> WorkerState:
    return replace(state, unwritten=(state.setups[0].image_size,) * len(state.setups), checksum=None)


def _image_progress(state: WorkerState, rank: int, unwritten: int) -> Transition:
    state = replace(state, unwritten=(*state.unwritten[:rank], unwritten, *state.unwritten[rank + 1 :]))
    if state.phase is WorkerPhase.PREPARING and not any(state.unwritten):
        return replace(state, phase=WorkerPhase.STOPPING), [Kill()]
    return state, []


def _load(state: WorkerState) -> Transition:
    """Has new workers load, with what earlier ones have measured. They try for the whole KV pool again."""
    footprint = msgspec.structs.replace(state.footprint, host_kv=state.setups[0].footprint.host_kv)
    setups = [
        msgspec.structs.replace(setup, footprint=footprint, checksum=state.checksum, measured=state.measured)
        for setup in state.setups
    ]
    return replace(state, phase=WorkerPhase.LOADING), [LoadModel(setups)]


def _loaded(state: WorkerState, loaded: Loaded) -> Transition:
    needed, largest = loaded.footprint.minimum, state.setups[0].largest_grant
    if needed > largest:
        message = f"as measured it needs {format_size(needed)} of {format_size(largest)}. Lower maxModelLen."
        return _kill_for(state, Problem("DoesNotFit", message), rank=0)
    state = replace(
        state,
        footprint=loaded.footprint,
        filling=loaded.footprint.serving,
        checksum=loaded.checksum,
        measured=loaded.problem is None,
        own_fallback=loaded.problem,
        restarts=replace(state.restarts, hung_loads=0),
    )
    if state.phase is not WorkerPhase.LOADING:
        # The workers were killed while this message was on its way.
        return state, []
    state, commands = _resize(state)
    return state, [ConnectJournal(), *commands]


def _resize(state: WorkerState) -> Transition:
    footprint = state.footprint
    reach = max(state.filled, footprint.serving) + _GROWTH_CHUNKS * footprint.chunk
    target = reach if reach < min(state.grant, footprint.maximum) else state.grant
    # Until the workers answer, they may hold the most that they have been told to.
    return replace(state, phase=WorkerPhase.RESIZING, filling=max(target, state.filling)), [Resize(target)]


def _resized(before: WorkerState, resized: Resized, now: float) -> Transition:
    state = replace(
        before,
        phase=WorkerPhase.RUNNING if before.phase is WorkerPhase.RESIZING else before.phase,
        filled=resized.grant,
        filling=0,
        copy_rate=resized.copy_rate,
        out_of_memory=resized.problem,
        may_grow=resized.problem is None,
        loaded=True,
        wants_load=False,
        failure=None,
    )
    awake = state.state == State.AWAKE
    commands: list[Command] = []
    if resized.problem:
        # Each attempt to grow stalls the step loop, so a replica that is awake tries ever more rarely.
        state = replace(state, growth_failures=state.growth_failures + 1 if awake else 0)
        pause = _GROWTH_BACKOFF.delay(state.growth_failures + 1)
        commands += [Log(logging.WARNING, resized.problem.message), StartTimer(pause, GrowthDue())]
    if state.state != before.state:
        commands.append(Log(logging.INFO, f"{state.state}, holding {format_size(state.held)}"))
    if not awake:
        return replace(state, serving=False), commands
    if state.has_requests:
        # The wake ends with the first progress, so that computing lost KV again counts as part of it.
        return state, commands
    state, wake = _begin_serving(state, now)
    return state, commands + wake


def _begin_serving(state: WorkerState, now: float) -> Transition:
    if state.serving or state.state != State.AWAKE:
        return state, []
    seconds = now - state.woken_at
    return replace(state, serving=True, wake_seconds=seconds), [RecordWake(seconds)]


def _kill_for(state: WorkerState, fault: Problem, rank: int | None) -> Transition:
    """Kills the workers for a fault, unless they have been killed already."""
    if state.phase in (WorkerPhase.STOPPING, WorkerPhase.CRASHING):
        return state, []
    return replace(state, phase=WorkerPhase.CRASHING), [Kill(fault, rank)]


def _without_workers(state: WorkerState) -> WorkerState:
    state = replace(state, serving=False, owes_token=state.has_requests)
    return replace(state, phase=WorkerPhase.ABSENT, filled=0, filling=0, out_of_memory=None)


def _crashed(state: WorkerState, event: Crashed, now: float) -> Transition:
    """Records a crash, and decides how the next workers differ and when they may start."""
    fallback = fallback_after(event.fault, event.heartbeat, state.setups)
    commands: list[Command] = [Log(logging.WARNING, fallback.problem.message)] if fallback else []
    state = _for_next_workers(state, event, fallback)
    state = replace(state, wants_load=True, restarts=state.restarts.with_crash(event.crash))
    if event.request_suspected:
        return state, commands
    state, pause = _back_off(state, event, now, fell_back=fallback is not None)
    return state, [*commands, StartTimer(pause, RestartDue())]


def _for_next_workers(state: WorkerState, event: Crashed, fallback: Fallback | None) -> WorkerState:
    """Applies the fallback, and forgets whatever the crash has put in doubt."""
    if fallback:
        state = replace(state, setups=fallback.setups, fallbacks=(fallback.problem, *state.fallbacks))
    # After wrong numbers, the weight image may be what is wrong.
    if event.fault.reason == WRONG_NUMBERS or any(state.unwritten):
        state = _without_image(state)
    if event.fault.reason == OUT_OF_MEMORY:
        state = replace(state, measured=False)
    # A worker that has fallen back by itself may not fit in what the one before it measured.
    outgrown = event.fault.reason == OUT_OF_MEMORY and event.heartbeat.phase == Phase.REHEARSING
    if outgrown or (fallback and fallback.remeasure):
        state = replace(state, footprint=state.setups[0].footprint, measured=False, own_fallback=None)
    return state


def _back_off(
    state: WorkerState, event: Crashed, now: float, *, fell_back: bool
) -> tuple[WorkerState, float]:
    """Counts a crash against the replica. Returns the pause before the next start too."""
    fault, heartbeat = event.fault, event.heartbeat
    restarts = state.restarts.after_death(fault, heartbeat, now)
    pause, failed = restarts.pause_after(fault)
    if fault.reason == STUCK and heartbeat.activity == "loading" and not fell_back:
        restarts = replace(restarts, hung_loads=restarts.hung_loads + 1)
        if hang_pause := restarts.pause_after_hung_load(state.load_timeout):
            message = f"{fault.message} {heartbeat.where}. If it is only slow, raise --load-timeout."
            fault = msgspec.structs.replace(fault, message=message)
            pause, failed = max(pause, hang_pause), True
    state = replace(state, phase=WorkerPhase.BACKING_OFF, restarts=restarts)
    # A failed replica asks for no turn during the pause, which leaves the device to others.
    return replace(state, failure=fault, wants_load=False) if failed else state, pause
