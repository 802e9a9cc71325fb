"""Measures where one request's time goes, and counts its tokens."""

import itertools
import math
import time
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple

from hotseat_engine.contract import DECODE, GPU_WAIT, PAUSED, PREFILL, QUEUE, Receipt

# A request that outlasts this many swaps counts its earliest sleeps as time with the GPU.
_MOST_SLEEPS = 4096

Period = tuple[float, float]


class Phase(NamedTuple):
    """A stretch of a request's life. All times in this module are by the monotonic clock."""

    name: str
    start: float
    stop: float


class Sleeps:
    """Owns the latest periods in which a replica was not awake. A replica starts that way."""

    def __init__(self) -> None:
        self._periods: deque[Period] = deque([(-math.inf, math.inf)], maxlen=_MOST_SLEEPS)

    def swapped(self, now: float, *, awake: bool) -> None:
        self._periods.append((self._periods.pop()[0], now) if awake else (now, math.inf))

    def since(self, start: float) -> list[Period]:
        return list(itertools.takewhile(lambda period: period[1] > start, reversed(self._periods)))[::-1]


def phases_of(
    arrived: float, began: float, first: float, end: float, sleeps: Iterable[Period]
) -> list[Phase]:
    """Cuts a request's life into phases, with no gap. `began` is its first step, and `first` its first token.

    Either is infinite if it has not come.
    """
    # The worker may begin a step a moment before the front hears that it is awake.
    asleep = [(start, min(stop, began) if start < began else stop) for start, stop in sleeps]
    stages = (arrived, began, QUEUE, GPU_WAIT), (began, first, PREFILL, PAUSED), (first, end, DECODE, PAUSED)
    phases = []
    for start, stop, with_gpu, without_gpu in stages:
        at, stop = max(start, arrived), min(stop, end)
        for fell, woke in asleep:
            if (fell := max(fell, at)) < (woke := min(woke, stop)):
                phases += [Phase(with_gpu, at, fell), Phase(without_gpu, fell, woke)]
                at = woke
        phases.append(Phase(with_gpu, at, stop))
    return [phase for phase in phases if phase.start < phase.stop]


class Meter:
    """One request's times and tokens. `http/records.py` makes it, and the request's stream fills it in."""

    def __init__(self, sleeps: Sleeps, *, for_gateway: bool = False) -> None:
        # Whether a gateway has asked for receipts.
        self.for_gateway = for_gateway
        self.arrived = time.monotonic()
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self._sleeps = sleeps
        self._began = self._first = math.inf

    def note_result(self, began: float, *, token: bool) -> None:
        """Notes a token, or a pooling model's rows, of a request whose first step was at `began`."""
        if self._first == math.inf:
            self._began = min(self._began, max(began, self.arrived))
            self._first = time.monotonic() if token else math.inf

    def phases(self) -> list[Phase]:
        sleeps = self._sleeps.since(self.arrived)
        return phases_of(self.arrived, self._began, self._first, time.monotonic(), sleeps)

    def receipt(self) -> Receipt:
        seconds: dict[str, float] = {}
        for name, start, stop in self.phases():
            seconds[name] = round(seconds.get(name, 0) + stop - start, 6)
        return Receipt(self.prompt_tokens, self.cached_tokens, self.output_tokens, seconds)


request_meter: ContextVar[Meter] = ContextVar("request_meter")


def current_meter() -> Meter:
    """The meter of the HTTP request that this task serves. Any other caller gets one that nobody reads."""
    return request_meter.get(None) or Meter(Sleeps())
