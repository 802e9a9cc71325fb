"""Times a device's part of a swap, which is a sleep and a wake, against a plain copy of the same bytes."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.memory.host import host_memory
from hotseat_engine.selftest import gauges
from hotseat_engine.selftest.gauges import memory_used, timed
from hotseat_engine.selftest.neighbour import Neighbour, neighbour
from hotseat_engine.selftest.table import Row, duration
from hotseat_engine.worker.runner import Runner
from hotseat_shared.sizes import format_size

_PINNED_SOURCE = 2**30


@dataclass(frozen=True)
class SwapTimes:
    moved: int
    # Medians, in seconds.
    sleep: float
    wake: float
    plain: float


def swap_rows(setup: WorkerSetup, runner: Runner) -> Iterator[Row]:
    """Hands the device back and forth between `runner` and the same model in another process."""
    on_gpu, footprint = setup.device != "cpu", runner.footprint
    runner.resize(footprint.overhead)
    others = memory_used(on_gpu=True) if on_gpu else 0
    with neighbour(setup) as other:
        booked = other.footprint.overhead
        other.resize(booked)
        residue = other.memory_used() - others
        if on_gpu:
            result = f"{format_size(max(residue, 0))}, booked as {format_size(booked)}"
            yield Row("a sleeper's residue", result, residue <= booked)
        else:
            yield Row("a sleeper's residue", f"{format_size(residue)} of host memory")
        times = time_swap(runner, 0, gauges.REPEATS, on_gpu=on_gpu, other=other)
    kv = format_size(footprint.arena(footprint.serving) - footprint.weights)
    yield Row("a turn's KV", f"{kv}, in the least grant that serves")
    rate = f"{times.moved / times.plain / 1e9:.1f} GB/s"
    yield Row(f"plain copy of {format_size(times.moved)}", f"{duration(times.plain)}, {rate}")
    swap = times.sleep + times.wake
    for name, seconds in (("sleep", times.sleep), ("wake", times.wake), ("swap of two processes", swap)):
        yield Row(name, f"{duration(seconds)}, {seconds / times.plain:.2f} times the plain copy")
    yield Row("target", "a swap within 1.15 times" if on_gpu else "a wake within 1.2 times")


def time_swap(
    runner: Runner, kept: int, repeats: int, *, on_gpu: bool, other: Neighbour | None = None
) -> SwapTimes:
    """`runner` sleeps, keeping `kept` bytes of its weights. Then `other` wakes, or else `runner`."""
    waker, rounds = other or runner, []
    runner.resize(runner.footprint.serving)
    plain_copy = _plain_copy(runner.model.arena.memory[kept : runner.footprint.weights], on_gpu=on_gpu)
    # The three timings alternate, so that other load on the machine affects them alike.
    for _ in range(repeats):
        rounds.append(
            (
                timed(plain_copy, on_gpu=on_gpu),
                timed(lambda: runner.resize(runner.footprint.overhead + kept), on_gpu=on_gpu),
                timed(lambda: waker.resize(waker.footprint.serving), on_gpu=on_gpu),
            )
        )
        if other:
            other.resize(other.footprint.overhead + kept)
            runner.resize(runner.footprint.serving)
    plain, sleep, wake = map(statistics.median, zip(*rounds, strict=True))
    return SwapTimes(runner.footprint.weights - kept, sleep, wake, plain)


def _plain_copy(target: torch.Tensor, *, on_gpu: bool) -> Callable[[], None]:
    """Returns a function that overwrites `target`, from memory that is pinned or on huge pages."""
    size = min(len(target), _PINNED_SOURCE) if on_gpu else len(target)
    source = torch.empty(size, dtype=torch.uint8, pin_memory=True) if on_gpu else host_memory(size)
    source.copy_(target[:size])

    def copy() -> None:
        for part in torch.split(target, size):
            part.copy_(source[: len(part)], non_blocking=on_gpu)

    return copy
