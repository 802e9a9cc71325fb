"""One replica as the turn policy sees it: what it holds, what it needs, and how long it may wait."""

import enum
import math
from dataclasses import dataclass, field
from functools import lru_cache

from hotseat_engine.contract import Demand, Footprint
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.tuning import TUNING


class Work(enum.IntEnum):
    """The most urgent kind of work that a replica has."""

    # Only lines of batches: none that is due, or some.
    DEFERRED_LINES = 0
    DUE_LINES = 1
    # Requests that somebody waits for. A load counts as those, and so does being alwaysAwake or idle.
    INTERACTIVE = 2


@dataclass(frozen=True, slots=True)
class TurnInput:
    """Sizes are bytes on one GPU. Times are seconds, on the same clock as the plan's `now`."""

    name: str
    footprint: Footprint
    terms: Terms
    # The grant that the last plan gave the replica.
    grant: int
    demand: Demand
    has_worker: bool
    # When its present wait began or, if it has no demand, when it became idle.
    since: float
    # When it first made progress that a pause would keep, or finished a load, in its present turn.
    serving_since: float | None
    # How long its last wake took. The start of a worker is left out, because a pause does not undo that.
    wake_seconds: float
    # How many bytes a second it copies to the GPU. This and the next three are 0 until they are measured.
    copy_rate: float = 0.0
    # How many tokens of prompts it computes a second, and how long its recent steps took.
    prefill_rate: float = 0.0
    step_seconds: float = 0.0
    # The time from its grant to its first token, when it has to start a worker.
    start_seconds: float = 0.0
    # This is higher if the replica has been busy more, or more lately. Only the order matters.
    warmth: float = 0.0
    # When a plan last changed its grant.
    resized_at: float = -math.inf
    # True while it has a worker, and its engine reports that weights are missing.
    asleep: bool = False
    # True while it starts a worker.
    loading: bool = False
    # When it last had an interactive request, and since when it has had lines that are due without a break.
    asked_at: float = -math.inf
    due_since: float = math.inf

    # Every plan reads the fields below of every replica, so they are computed once.
    # True if the replica wants a turn.
    busy: bool = field(init=False)
    work: Work = field(init=False)
    # The grants that have KV for its longest request and for all its requests, and the most that it may get.
    floor: int = field(init=False)
    wanted: int = field(init=False)
    ceiling: int = field(init=False)
    # The grant that holds all its weights and no KV.
    dozing: int = field(init=False)
    # The largest useful grant that is too small to serve.
    resting: int = field(init=False)
    # The part of its grant that it has a use for.
    kept: int = field(init=False)
    # What a second of waiting costs it: its requests, divided by its maxWait. A bulk job counts as one
    # request, whose maxWait is the time that its texts will take.
    urgency: float = field(init=False)

    def __post_init__(self) -> None:
        footprint, terms, demand = self.footprint, self.terms, self.demand
        dozing, resting, least, ceiling = _fixed_levels(footprint, terms)
        floor = wanted = least
        if demand.tokens or demand.longest:
            floor = max(least, _floor(footprint, footprint.blocks_for(demand.longest)))
            ceiling = max(ceiling, floor)
            wanted = min(max(footprint.awake(demand.tokens), floor), ceiling)
        busy = demand.any or (terms.always_awake and self.has_worker)
        holds = self.has_worker or (busy and self.grant >= floor)
        assign = object.__setattr__
        assign(self, "busy", busy)
        work = Work.INTERACTIVE
        if demand.lines and not (demand.interactive or demand.load or terms.always_awake):
            work = Work.DUE_LINES if demand.due else Work.DEFERRED_LINES
        assign(self, "work", work)
        assign(self, "dozing", dozing)
        assign(self, "resting", resting)
        assign(self, "floor", floor)
        assign(self, "wanted", wanted)
        assign(self, "ceiling", ceiling)
        assign(self, "kept", used(footprint, min(self.grant, ceiling)) if holds else 0)
        # A pooling model's queue that outlasts its maxWait is a bulk job, in however many requests it came.
        queued = demand.prefill / self.prefill_rate if self.prefill_rate and not footprint.has_kv else 0.0
        urgency = 1 / queued if queued > terms.max_wait else (demand.interactive or 1) / terms.max_wait
        assign(self, "urgency", urgency)

    @property
    def deadline(self) -> float:
        """When the replica should be serving, to keep its maxWait."""
        if self.demand.interactive:
            return self.since + self.terms.max_wait
        return self.since + max(self.terms.max_wait, TUNING.load_wait_seconds)

    @property
    def effective_deadline(self) -> float:
        """The deadline, brought forward by the priority. The waiter with the earliest goes first."""
        return self.deadline - self.terms.priority * TUNING.priority_seconds

    @property
    def starving_at(self) -> float:
        """When it begins to outrank every priority, so that its requests are served before they time out."""
        return self.since + self.terms.timeout * TUNING.starving_share

    @property
    def patience(self) -> float:
        """The share of a neighbour's maxWait for which its due lines wait. It falls while they stay due."""
        behind = max(self.since - self.due_since, 0.0)
        return max(1 / (1 + behind / TUNING.behind_seconds), TUNING.least_patience)

    def return_seconds(self, missing: int, *, starts: bool) -> float:
        """The part of a wake that cannot be interrupted: the copy of these bytes, or a worker's start."""
        if starts:
            return self.start_seconds or TUNING.default_start_seconds
        return missing / self.copy_rate if self.copy_rate else self.wake_seconds

    @property
    def missing(self) -> int:
        """The bytes of its weights that are not on the GPU."""
        weights = self.footprint.weights
        present = self.kept - self.footprint.overhead
        return weights if present <= 0 else max(weights - present, 0)

    @property
    def recompute_seconds(self) -> float:
        """For how long a turn would only compute again what the last pause has lost."""
        return self.demand.recompute / self.prefill_rate if self.prefill_rate else 0.0

    @property
    def prefill_seconds(self) -> float:
        """How long a turn would take until each of its requests has had a token, or a first result."""
        tokens = self.demand.prefill + self.demand.recompute
        seconds = tokens / self.prefill_rate if self.prefill_rate else 0.0
        # A pooling model shares each step among its requests, so the length of its queue delays none.
        return seconds if self.footprint.has_kv else min(seconds, self.step_seconds)

    @property
    def kv_copy_seconds(self) -> float:
        """How long its requests' KV takes to cross to or from host memory."""
        footprint, demand = self.footprint, self.demand
        if not footprint.host_kv or not self.copy_rate:
            return 0.0
        size = footprint.blocks_for(max(demand.tokens - demand.prefill, 0)) * footprint.block_bytes
        return min(size, footprint.host_kv) / self.copy_rate

    @property
    def pause_seconds(self) -> float:
        """How long it takes to give up its turn: it ends its step, and saves its KV."""
        return self.step_seconds + self.kv_copy_seconds

    @property
    def next_wake(self) -> tuple[float, float]:
        """The seconds that its next wake should take: for the copy, and from there to its first tokens."""
        if not self.copy_rate:
            return 0.0, self.wake_seconds if self.has_worker else max(self.wake_seconds, self.start_seconds)
        copy = self.missing / self.copy_rate
        if not self.has_worker:
            return copy, max(self.start_seconds - copy, 0.0)
        if not self.prefill_rate:
            return copy, max(self.wake_seconds - copy, 0.0)
        prefill, max_wait = self.prefill_seconds, self.terms.max_wait
        # Prompts that no head start could finish in time are no reason to cut every neighbour's turn short.
        # The estimate errs high, since it knows no prefix cache, so the head start falls off gradually.
        if prefill > max_wait:
            prefill = max(2 * max_wait - prefill, TUNING.overlong_prefill_share * max_wait)
        return copy, self.kv_copy_seconds + self.step_seconds + prefill


@lru_cache(maxsize=4096)
def used(footprint: Footprint, grant: int) -> int:
    """`Footprint.used`, cached because successive plans ask about the same grants."""
    return footprint.used(grant)


@lru_cache(maxsize=4096)
def _fixed_levels(footprint: Footprint, terms: Terms) -> tuple[int, ...]:
    """Returns the grants `dozing` and `resting`, and `floor` and `ceiling` while there is no request."""
    # An alwaysAwake model never waits, so it keeps the KV for any request that may come.
    least = footprint.minimum if terms.always_awake else footprint.serving
    floor = footprint.used(max(least, terms.min_memory or 0))
    ceiling = max(footprint.used(terms.max_memory or footprint.maximum), floor)
    return footprint.dozing, footprint.used(min(footprint.dozing, footprint.serving - 1)), floor, ceiling


@lru_cache(maxsize=4096)
def _floor(footprint: Footprint, blocks: int) -> int:
    """The least grant that serves a request of this many blocks."""
    return footprint.used(footprint.floor(blocks * footprint.block_size))
