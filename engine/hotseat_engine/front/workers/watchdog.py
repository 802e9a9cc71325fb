"""Tells a stuck worker from a slow one, by its heartbeat."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_engine.front.requests.poison import STOPPED
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, Heartbeat, Phase, read_heartbeat
from hotseat_engine.ipc.worker_setup import WorkerSetup

STUCK = "WorkerStuck"
# A step that is all prompt gets this many step time-outs more than a decode step.
_FULL_PREFILL = 8
# A step may always take this many times as long as the one before it.
_SLOWDOWN = 4
# A resize is allowed the time to read the weights from a slow disk, at this many bytes a second.
_WAKE_RATE = 50e6
# Workers with nothing to do are looked at this often, in case one has been stopped.
_RESTING_SECONDS = 5.0


@dataclass(frozen=True)
class Timeouts:
    """The seconds allowed for a decode step, and between two heartbeats of a load."""

    step: float
    load: float


def time_allowed(heartbeat: Heartbeat, setup: WorkerSetup, timeouts: Timeouts, last_step: float) -> float:
    """The seconds for which a running worker may stay on this heartbeat."""
    if heartbeat.activity == "loading":
        return timeouts.load
    if heartbeat.activity == "resizing":
        return timeouts.step + (setup.footprint.weights + setup.footprint.host_kv) / _WAKE_RATE
    fitted = timeouts.step * (1 + _FULL_PREFILL * heartbeat.prefill_tokens / setup.max_batch_tokens)
    return max(fitted, _SLOWDOWN * last_step, _SLOWDOWN * BEAT_SECONDS)


def last_heartbeat(heartbeat_fds: list[int], rank: int | None) -> Heartbeat:
    """What the workers were doing when `rank`, or all, failed. After the load, rank 0 speaks for all."""
    heartbeats = _read_all(heartbeat_fds)
    if heartbeats[0].activity != "loading":
        return heartbeats[0]
    return heartbeats[_slowest_ranks(heartbeats)[0] if rank is None else rank]


async def until_stuck(
    heartbeat_fds: list[int],
    stopped_rank: Callable[[], int | None],
    setup: WorkerSetup,
    timeouts: Timeouts,
    has_work: Callable[[], bool] = lambda: True,
) -> tuple[Problem, int | None]:
    """Waits until the workers are stuck or stopped. Returns the fault, and its rank if that is known.

    The rank is often unknown, because the others wait for one that hangs, and so all fall silent.
    Workers that have been given nothing to do are silent too.
    """
    seen, silent, stopped, last_step = [Heartbeat()] * len(heartbeat_fds), 0.0, 0.0, 0.0
    while True:
        while not stopped and not has_work() and seen[0].activity == "idle" and stopped_rank() is None:
            await asyncio.sleep(min(_RESTING_SECONDS, timeouts.step / 4))
            silent = 0.0
        before = time.monotonic()
        await asyncio.sleep(BEAT_SECONDS)
        # Time in which the front itself did not run is not held against the worker.
        passed = min(time.monotonic() - before, 2 * BEAT_SECONDS)
        heartbeats, rank = _read_all(heartbeat_fds), stopped_rank()
        stopped = 0.0 if rank is None else stopped + passed
        if stopped >= timeouts.step:
            return Problem(STOPPED, f"the worker has been stopped for {stopped:.0f} s", transient=True), rank
        last = seen[0]
        if heartbeats != seen:
            last_step = silent if last.activity == "stepping" and not last.prefill_tokens else 0.0
            seen, silent = heartbeats, 0.0
            continue
        silent += passed
        if not stopped and silent >= time_allowed(last, setup, timeouts, last_step):
            suspects = _slowest_ranks(heartbeats) if last.activity == "loading" else range(len(heartbeats))
            message = f"the worker made no progress for {silent:.0f} s"
            return Problem(STUCK, message, transient=True), suspects[0] if len(suspects) == 1 else None


def _read_all(heartbeat_fds: list[int]) -> list[Heartbeat]:
    """Reads each rank's heartbeat. One that is caught in the middle of a write is taken to be a step's."""
    return [
        read_heartbeat(descriptor) or Heartbeat(-1, "stepping", phase=None) for descriptor in heartbeat_fds
    ]


def _slowest_ranks(heartbeats: list[Heartbeat]) -> list[int]:
    """The ranks in the earliest phase of a load, for which any others are waiting."""
    places = [[*Phase, None].index(heartbeat.phase) for heartbeat in heartbeats]
    return [rank for rank, place in enumerate(places) if place == min(places)]
