"""Chooses among implementations of an operation by timing them, once on each machine.

No rule says whether our product or torch's is faster: that depends on the CPU, on torch's libraries and on
the number of rows. They round differently, so the first choice to reach the cache holds for every process.
"""

import functools
import hashlib
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from hotseat_kernels.cpu import compiler

Candidate = TypeVar("Candidate")
# Given a candidate and a number of rows, it returns a call to time, and the size of that call's weights.
Sample = Callable[[Candidate, int], tuple[Callable[[], object], int]]

# Rows are classed as 1, 2, up to 4, up to 8 and so on, and then all above 128. Each class is timed at these.
ROWS = (1, 2, 4, 6, 12, 23, 45, 90, 384)
# The usual candidate stays unless another takes less than this share of its time, so that machines of one
# kind mostly agree.
_MARGIN = 0.95
# torch's candidates must take less than this share. Its threads are slower to wake than ours, which the time
# of one thread does not show.
_TORCH_MARGIN = 0.85
# Candidates within this factor of the fastest are timed for more rounds, for so many seconds in all. So is
# the usual one, lest a moment of a busy machine rule it out.
_CLOSE, _ROUNDS, _SECONDS = 1.3, 5, 0.15
_LONG_SECONDS = 0.02
_LOCK = threading.Lock()


@dataclass(frozen=True)
class ByRows(Generic[Candidate]):
    """A candidate for each class of rows. The last also has all further classes."""

    chosen: Sequence[Candidate]

    def __getitem__(self, rows: int) -> Candidate:
        return self.chosen[min(max(rows - 1, 0).bit_length(), len(self.chosen) - 1)]


def choose(
    shape: Hashable,
    candidates: Mapping[str, Candidate],
    usual: Callable[[int], str],
    sample: Sample[Candidate] | None,
) -> ByRows[Candidate]:
    """Returns the choice for a class of shape, whose `repr` must be the same in every process.

    `usual` names a candidate for any number of rows. Those serve if there is no `sample`, and also if
    the cache cannot keep a choice, since the next process might then time its way to another.
    """
    names = [usual(rows) for rows in ROWS]
    if sample and len(candidates) > 1:
        key = hashlib.sha256(repr((_software(), shape, *candidates)).encode()).hexdigest()
        with _LOCK:
            if (kept := compiler.cache.get(key)) is None:
                kept = compiler.cache.setdefault(key, "\n".join(_race(candidates, names, sample)).encode())
        names = kept.decode().splitlines() if kept else names
    return ByRows([candidates[name] for name in names])


def fastest(seconds: Mapping[str, float], usual: str) -> str:
    def weighed(name: str) -> float:
        margin = _TORCH_MARGIN if name.startswith("torch") else _MARGIN
        return seconds[name] / (1 if name == usual else margin)

    return min(seconds, key=weighed)


def _race(candidates: Mapping[str, Candidate], usual: Sequence[str], sample: Sample[Candidate]) -> list[str]:
    """It times one thread, so that neither busy cores nor a worker's number of threads decides."""
    threads, left = torch.get_num_threads(), _SECONDS
    # Each candidate's latest time for a weight. More rows take no less, so it may rule the candidate out.
    latest, winners = dict.fromkeys(candidates, 0.0), []
    torch.set_num_threads(1)
    try:
        for rows, favourite in zip(ROWS, usual, strict=True):
            samples, best = {}, dict[str, float]()
            for name in sorted(latest, key=latest.__getitem__):
                if name == favourite or latest[name] <= _CLOSE * min(best.values(), default=math.inf):
                    samples[name] = sample(candidates[name], rows)
                    # A first call may compile or prepare, which counts for little only in a long one.
                    calls = 2 if latest[name] * samples[name][1] < _LONG_SECONDS else 1
                    best[name] = min(_seconds(*samples[name]) for _ in range(calls))
            for _ in range(_ROUNDS):
                limit = _CLOSE * min(best.values())
                close = [name for name in best if name == favourite or best[name] <= limit]
                for name in close if len(close) > 1 and left > 0 else ():
                    best[name] = min(best[name], _seconds(*samples[name]))
                    left -= best[name] * samples[name][1]
            latest |= best
            winners.append(fastest(best, favourite))
    finally:
        torch.set_num_threads(threads)
    return winners


def _seconds(call: Callable[[], object], size: int) -> float:
    """The thread's own clock leaves out other processes' time, but in a sandbox it may tick too seldom."""
    wall, own = time.perf_counter(), time.thread_time()
    call()
    own, wall = time.thread_time() - own, time.perf_counter() - wall
    return min(wall, own or wall) / size


@functools.cache
def _software() -> tuple[object, ...]:
    """All that a choice depends on. This package's source stands for the version of its kernels."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    capability = torch.backends.cpu.get_cpu_capability()
    return compiler.TARGET, torch.__version__, capability, hashlib.sha256(source).digest()
