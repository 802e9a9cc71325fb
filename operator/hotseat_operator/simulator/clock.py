"""Virtual time, and a GPU's two shared resources in it: its compute and its copy lane."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable

Action = Callable[[], None]


class Clock:
    """Owns the virtual time and the pending actions. Actions for the same time run in the order given."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._tie_breaker = itertools.count()

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def at(self, time: float, action: Action) -> None:
        heapq.heappush(self._events, (time, next(self._tie_breaker), action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def run(self, until: float = math.inf) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()


class Alarm:
    """A timer that runs its action once, at the time that it was last set for. None cancels it."""

    def __init__(self, clock: Clock, action: Action) -> None:
        self._clock = clock
        self._action = action
        self._time: float | None = None

    def set(self, time: float | None) -> None:
        if time is not None and time != self._time:
            self._clock.at(time, self._ring)
        self._time = time

    def _ring(self) -> None:
        if self._time == self._clock.now:
            self._time = None
            self._action()


class Compute:
    """A time-sliced GPU, on which each of k tasks gets a k-th of the time.

    A task is identified by `done`, the action that runs when it ends.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm = Alarm(clock, self._finish)
        # `_served` is the GPU time that a task would have had by `_read_at`, had it run from the start.
        self._served = self._read_at = 0.0
        self._ends: dict[Action, float] = {}

    def start(self, seconds: float, done: Action) -> None:
        self._catch_up()
        self._ends[done] = self._served + seconds
        self._set_alarm()

    def left(self, done: Action) -> float:
        self._catch_up()
        return self._ends[done] - self._served

    def shorten(self, seconds: float, done: Action) -> None:
        self._catch_up()
        self._ends[done] -= seconds
        self._set_alarm()

    def _catch_up(self) -> None:
        if self._ends:
            self._served += (self._clock.now - self._read_at) / len(self._ends)
        self._read_at = self._clock.now

    def _set_alarm(self) -> None:
        ends = self._ends
        left = max(min(ends.values()) - self._served, 0.0) * len(ends) if ends else None
        self._alarm.set(None if left is None else self._clock.now + left)

    def _finish(self) -> None:
        self._catch_up()
        done = min(self._ends, key=self._ends.__getitem__)
        del self._ends[done]
        self._set_alarm()
        done()


class Lane:
    """The link between the host and a GPU, which makes one copy at a time.

    Weights are copied in the order in which they were asked for. They go in parts, so a copy of KV gets in
    between two parts, and delays them by as long as it takes.
    """

    def __init__(self, clock: Clock, rate: float) -> None:
        self._clock = clock
        self._rate = rate
        self._alarm = Alarm(clock, self._finish)
        # Each copy of weights, with the time at which it ends.
        self._copies: deque[tuple[float, Action]] = deque()
        self._kv_ends = 0.0

    def copy_weights(self, size: int, done: Action) -> None:
        begins = self._copies[-1][0] if self._copies else max(self._kv_ends, self._clock.now)
        self._copies.append((begins + size / self._rate, done))
        self._alarm.set(self._copies[0][0])

    def copy_kv(self, size: int, done: Action) -> None:
        seconds = size / self._rate
        self._kv_ends = max(self._kv_ends, self._clock.now) + seconds
        self._clock.at(self._kv_ends, done)
        if self._copies:
            self._copies = deque((ends + seconds, action) for ends, action in self._copies)
            self._alarm.set(self._copies[0][0])

    def _finish(self) -> None:
        _, done = self._copies.popleft()
        self._alarm.set(self._copies[0][0] if self._copies else None)
        done()
