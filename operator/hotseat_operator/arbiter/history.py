"""What a replica's past says of it: how busy it is, and which of its waits overran."""

import math
from collections import defaultdict, deque
from statistics import mode

from hotseat_engine.contract import Report
from hotseat_operator.policy.usage import MISS_SECONDS, Cause, Usage

# Past demand fades by a factor of e in these times.
# The slow average spans lulls, and the quick one shows them.
FADE_SECONDS, NOW_SECONDS = 2400.0, 30.0
# The policy aims just short of maxWait, so jitter alone takes some waits a little past it.
_TOLERANCE = 1.1


class History:
    """Owns two moving averages of one replica's demand, and when and why it has missed its maxWait.

    The lines of batches count for neither, since they fill whatever time is left and have no maxWait.
    """

    def __init__(self, now: float, sibling: "History | None" = None) -> None:
        """A new replica is expected to be as busy as a `sibling` of the same model has been."""
        self._added = self._noted = now
        self._began: float = sibling._began if sibling else now
        self._has_requests = False
        # The slow and the quick average of the share of time with requests, as of `_noted`.
        self._busy: float = sibling._faded(sibling._busy, FADE_SECONDS, now) if sibling else 0.0
        self._busy_now = 0.0
        self._misses: deque[tuple[float, Cause]] = deque()
        # When its present wait becomes a miss. None while no request waits.
        self._late_at: float | None = None
        # The seconds of that wait by their cause, and the cause that holds now, with its start.
        self._spent: defaultdict[Cause, float] = defaultdict(float)
        self._cause: tuple[Cause, float] | None = None

    @property
    def waiting(self) -> bool:
        return self._late_at is not None

    @property
    def warmth(self) -> float:
        """The time at which its fading average would have been 1. Unlike that, it is constant while idle."""
        return self._noted + FADE_SECONDS * math.log(self._busy) if self._busy else -math.inf

    def hear(self, report: Report | None, max_wait: float, now: float) -> None:
        self._busy_now = self._faded(self._busy_now, NOW_SECONDS, now)
        self._busy, self._noted = self._faded(self._busy, FADE_SECONDS, now), now
        self._has_requests = bool(report and report.demand.interactive)
        # A first load takes as long as it takes, and is no sign of a crowded GPU.
        if report and report.demand.interactive and report.loaded and not report.serving:
            if self._late_at is None:
                self._late_at = now - report.demand.waited + _TOLERANCE * max_wait
        elif self._late_at is not None:
            if now > self._late_at:
                self._misses.append((now, self._main_cause(now)))
            self._late_at = None
            self.blame(None, now)
        while self._misses and self._misses[0][0] < now - MISS_SECONDS:
            self._misses.popleft()

    def blame(self, cause: Cause | None, now: float) -> None:
        """Notes what the present wait is for from now on. None means that it has done no harm so far."""
        if cause is None:
            self._spent.clear()
        elif self._cause:
            self._spent[self._cause[0]] += now - self._cause[1]
        self._cause = (cause, now) if cause else None

    def misses(self, now: float) -> list[Cause]:
        """The cause of each recent miss, the present wait's included."""
        past = [cause for time, cause in self._misses if time >= now - MISS_SECONDS]
        return [*past, self._main_cause(now)] if self._late_at is not None and now > self._late_at else past

    def usage(self, now: float) -> Usage:
        overdue = 0.0 if self._late_at is None else max(now - self._late_at, 0.0)
        misses = self.misses(now)
        # A new replica's average covers only the time for which it has been watched.
        weight = -math.expm1((self._began - now) / FADE_SECONDS)
        return Usage(
            busy=min(self._faded(self._busy, FADE_SECONDS, now) / weight, 1.0) if weight else 0.0,
            misses=len(misses),
            overdue=overdue,
            age=now - self._added,
            busy_now=self._faded(self._busy_now, NOW_SECONDS, now),
            cause=mode(misses) if misses else Cause.CROWDED,
        )

    def _main_cause(self, now: float) -> Cause:
        """The cause that has taken the most of the present wait."""
        spent = self._spent.copy()
        if self._cause:
            spent[self._cause[0]] += now - self._cause[1]
        return max(spent, key=spent.__getitem__, default=Cause.CROWDED)

    def _faded(self, share: float, seconds: float, now: float) -> float:
        kept = math.exp((self._noted - now) / seconds)
        return share * kept + self._has_requests * (1 - kept)
