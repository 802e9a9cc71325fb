"""One replica as the turn policy sees it: what it holds, what it needs, and how long it may wait."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

from hotseat_engine.contract import Demand, Footprint
from hotseat_operator.policy.terms import Terms

# A point of priority counts as this much waiting, until the waiter is `starving_at`.
PRIORITY_SECONDS = 5.0
# A load that no request waits for pauses a busy model only after this long.
LOAD_WAIT_SECONDS = 30.0
# A model whose maxWait is this many times another's is batch work beside it.
BATCH_RATIO = 20.0


@dataclass(frozen=True, slots=True)
class TurnInput:
    name: str
    footprint: Footprint
    terms: Terms
    # What the last plan gave it.
    grant: int
    demand: Demand
    has_worker: bool
    # When its present wait began, or its idleness if it has no demand.
    since: float
    # When its present turn first bore fruit. None until it has.
    serving_since: float | None
    # What its last wake cost, less the start of a worker: a pause does not undo that.
    wake_seconds: float
    # Bytes a second. Like the two below, it is 0 until it has been measured.
    copy_rate: float = 0.0
    # From having its weights to serving, for each token of its demand: prompts, and paused requests again.
    resume_seconds: float = 0.0
    # From its grant to its first token, when it has no worker.
    start_seconds: float = 0.0
    # Higher if it has been busy more, or more lately. Only the order matters.
    warmth: float = 0.0

    # Every plan reads these of every replica, so they are worked out once.
    busy: bool = field(init=False)
    # The least that it gets in a turn, enough for all its requests, and the most that it gets.
    floor: int = field(init=False)
    wanted: int = field(init=False)
    ceiling: int = field(init=False)
    dozing: int = field(init=False)
    # Its grant, less what it has no use for.
    kept: int = field(init=False)
    # What it has at stake in a second of waiting.
    weight: float = field(init=False)

    def __post_init__(self) -> None:
        footprint, terms = self.footprint, self.terms
        levels = _levels(footprint, terms.min_memory, terms.max_memory, self.demand.tokens)
        dozing, floor, wanted, ceiling = levels
        busy = self.demand.any or (terms.always_awake and self.has_worker)
        holds = self.has_worker or (busy and self.grant >= floor)
        object.__setattr__(self, "busy", busy)
        object.__setattr__(self, "dozing", dozing)
        object.__setattr__(self, "floor", floor)
        object.__setattr__(self, "wanted", wanted)
        object.__setattr__(self, "ceiling", ceiling)
        object.__setattr__(self, "kept", used(footprint, min(self.grant, ceiling)) if holds else 0)
        object.__setattr__(self, "weight", max(self.demand.requests, 1) / terms.max_wait)

    @property
    def deadline(self) -> float:
        patience = self.terms.max_wait
        return self.since + (patience if self.demand.requests else max(patience, LOAD_WAIT_SECONDS))

    @property
    def rank(self) -> float:
        """Lower goes first."""
        return self.deadline - self.terms.priority * PRIORITY_SECONDS

    @property
    def starving_at(self) -> float:
        """From here on it outranks any priority, since it could never age past its timeout."""
        return self.since + self.terms.timeout / 2

    def outranks_at(self, holder: "TurnInput") -> float:
        """Paused any sooner, the holder would be ahead of this waiter and take the turn straight back."""
        terms = holder.terms
        return min(self.rank - terms.max_wait + terms.priority * PRIORITY_SECONDS, self.starving_at)

    def is_batch_beside(self, other: "TurnInput") -> bool:
        return self.terms.max_wait >= BATCH_RATIO * other.terms.max_wait

    @property
    def stop_at(self) -> float:
        return math.inf if self.busy or self.terms.stop_after is None else self.since + self.terms.stop_after

    @property
    def missing(self) -> int:
        """The part of its weights that is not on the GPU."""
        footprint = self.footprint
        return min(max(footprint.overhead + footprint.weights - self.kept, 0), footprint.weights)

    @property
    def next_wake(self) -> tuple[float, float]:
        """The seconds that its wake would take: for the copy, and from there to its first token."""
        if not self.copy_rate:
            return 0.0, self.wake_seconds if self.has_worker else max(self.wake_seconds, self.start_seconds)
        copy = self.missing / self.copy_rate
        return copy, self.resume_seconds * self.demand.tokens if self.has_worker else max(
            self.start_seconds - copy, 0.0
        )


@lru_cache(maxsize=4096)
def used(footprint: Footprint, grant: int) -> int:
    return footprint.used(grant)


@lru_cache(maxsize=4096)
def _levels(footprint: Footprint, least: int | None, most: int | None, tokens: int) -> tuple[int, ...]:
    floor = footprint.used(max(footprint.minimum, least or 0))
    ceiling = max(footprint.used(most or footprint.maximum), floor)
    return footprint.dozing, floor, min(max(footprint.awake(tokens), floor), ceiling), ceiling
