"""Tells a stuck worker from a slow one, by its pulse."""

import asyncio
import time
from collections.abc import Callable

from hotseat_engine.contract import Problem
from hotseat_engine.core.pulse import BEAT_SECONDS, Pulse, read_pulse
from hotseat_engine.core.setup import Setup

STOPPED = "WorkerStopped"
# A step that is all prompt gets this many step time-outs more than a decode step.
_FULL_PREFILL = 8
# A step may always take this many times as long as the one before it.
_SLOWDOWN = 4
# Slow disks, in bytes a second: for a wake from a file, and for a first load with its compiling.
_WAKE_RATE, _LOAD_RATE = 50e6, 10e6
_LOAD_TIMEOUTS = 30


def time_allowed(pulse: Pulse, setup: Setup, step_timeout: float, last_step: float) -> float:
    """The seconds for which a running worker may do this without a beat."""
    weights = setup.footprint.weights
    if pulse.doing == "loading":
        return max(_LOAD_TIMEOUTS * step_timeout, 600) + weights / _LOAD_RATE
    if pulse.doing == "resizing":
        return step_timeout + (weights + setup.footprint.host_kv) / _WAKE_RATE
    fitted = step_timeout * (1 + _FULL_PREFILL * pulse.prefill_tokens / setup.max_batch_tokens)
    return max(fitted, _SLOWDOWN * last_step, _SLOWDOWN * BEAT_SECONDS)


async def until_stuck(
    pulse_fd: int, stopped_rank: Callable[[], int | None], setup: Setup, step_timeout: float
) -> tuple[Problem, int | None]:
    """The fault, and its rank if that can be told. The pulse is rank 0's, which waits for any that hangs."""
    last, silent, stopped, last_step = Pulse(), 0.0, 0.0, 0.0
    while True:
        before = time.monotonic()
        await asyncio.sleep(BEAT_SECONDS)
        # Time in which the front itself did not run is not held against the worker.
        passed = min(time.monotonic() - before, 2 * BEAT_SECONDS)
        pulse, rank = read_pulse(pulse_fd), stopped_rank()
        stopped = 0.0 if rank is None else stopped + passed
        if stopped >= step_timeout:
            return Problem(STOPPED, f"the worker has been stopped for {stopped:.0f} s", transient=True), rank
        if pulse is None or pulse.count != last.count:
            last_step = silent if last.doing == "stepping" and not last.prefill_tokens else 0.0
            last, silent = pulse or last, 0.0
            continue
        silent += passed
        if not stopped and silent >= time_allowed(pulse, setup, step_timeout, last_step):
            message = f"the worker made no progress for {silent:.0f} s"
            return Problem("WorkerStuck", message, transient=True), None if setup.ranks > 1 else 0
