"""When a holder yields its turn to a waiter. The same rules hold on one GPU and on several."""

import math
from collections.abc import Iterable

import msgspec

from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput, Work


class Claim(msgspec.Struct, frozen=True):
    """A waiter's claim on a turn. It is a Struct because a plan makes many, and those are quick to make."""

    # These four are the waiter's own, as `TurnInput` and its terms give them.
    since: float
    max_wait: float
    effective_deadline: float
    starving_at: float
    # When the waiter's turn has to begin.
    due: float
    # True if other replicas are waiting too.
    hurried: bool
    # True if the holder's worker would have to be stopped, and not only put to sleep.
    stops_worker: bool
    # The waiter, if it has only lines of batches.
    lines: TurnInput | None = None

    @classmethod
    def of(
        cls, waiter: TurnInput, due: float, *, hurried: bool = False, stops_worker: bool = False
    ) -> "Claim":
        max_wait = waiter.terms.max_wait
        times = waiter.since, max_wait, waiter.effective_deadline, waiter.starving_at, due
        return cls(*times, hurried, stops_worker, None if waiter.work == Work.INTERACTIVE else waiter)


def yield_time(holder: TurnInput, claim: Claim) -> tuple[float, Reason]:
    """Returns the time from which the holder yields to the claim, and the reason for waiting until then."""
    if not holder.busy:
        if claim.lines:
            return spared_until(holder, claim.lines, stops=claim.stops_worker)
        return _lingers_until(holder, claim), Reason.HOLDER_LINGERS
    if claim.lines and claim.lines.work == Work.DEFERRED_LINES:
        return math.inf, Reason.IDLE_TIME_ONLY
    if holder.terms.always_awake:
        return math.inf, Reason.HOLDER_ALWAYS_AWAKE
    if holder.work == Work.DEFERRED_LINES and not holder.loading:
        return -math.inf, Reason.NOT_DUE
    if holder.serving_since is None:
        return math.inf, Reason.HOLDER_WAKING

    paid_back = holder.serving_since + _shortest_turn(holder, claim)
    if claim.lines:
        due, reason = _due_lines_turn(holder, claim.lines, stops=claim.stops_worker)
        return (paid_back, Reason.HOLDER_PAYING_BACK) if paid_back > due else (due, reason)
    due = claim.due
    if not holder.footprint.has_kv:
        due = min(due, claim.since + TUNING.pooling_share * claim.max_wait)
    if holder.work != Work.INTERACTIVE:
        # Neither the cost of its wake nor its priority lets a batch make a request late.
        return min(due, claim.due - TUNING.lines_margin * claim.max_wait), Reason.NOT_DUE
    if is_batch(holder.terms.max_wait, claim.max_wait):
        # Batch work yields as soon as its turn is paid for or the waiter is due. Other work waits for both.
        time, reason = min(paid_back, due), Reason.HOLDER_PAYING_BACK
    elif paid_back > due:
        time, reason = paid_back, Reason.HOLDER_PAYING_BACK
    else:
        time, reason = due, Reason.NOT_DUE

    outranked = outranked_at(holder, claim)
    return (outranked, Reason.HOLDER_OUTRANKS) if outranked > time else (time, reason)


def spared_until(idle: TurnInput, lines: TurnInput, *, stops: bool) -> tuple[float, Reason]:
    """Until when an idle replica keeps its weights, or with `stops` its worker, from these lines."""
    if _would_miss(idle, lines, stops=stops):
        until, reason = idle.asked_at + TUNING.cold_seconds, Reason.NEIGHBOUR_WOULD_MISS
    else:
        until, reason = idle.asked_at + TUNING.batch_linger_seconds, Reason.HOLDER_LINGERS
    if lines.work == Work.DUE_LINES:
        # It is spared no longer than if it were busy.
        return min(until, _due_lines_turn(idle, lines, stops=stops)[0]), reason
    return max((until, reason), (idle.since + TUNING.linger_seconds, Reason.HOLDER_LINGERS))


def _due_lines_turn(holder: TurnInput, lines: TurnInput, *, stops: bool) -> tuple[float, Reason]:
    """When a busy holder yields to lines that are due. Their own model's maxWait does not bear on it."""
    if holder.work != Work.INTERACTIVE:
        return min(lines.since + TUNING.lines_turn_seconds, lines.starving_at), Reason.NOT_DUE
    if _would_miss(holder, lines, stops=stops):
        return lines.starving_at, Reason.NEIGHBOUR_WOULD_MISS
    return min(lines.since + lines.patience * holder.terms.max_wait, lines.starving_at), Reason.NOT_DUE


def _would_miss(other: TurnInput, lines: TurnInput, *, stops: bool) -> bool:
    """Whether the way to a turn for the lines, and straight back, takes longer than the other's maxWait."""
    there = lines.return_seconds(lines.missing, starts=not lines.has_worker)
    back = other.return_seconds(other.footprint.weights, starts=stops)
    return there + back + TUNING.handover_seconds > other.terms.max_wait


def _shortest_turn(holder: TurnInput, claim: Claim) -> float:
    """For how long the holder has to serve before its turn has paid for its wake."""
    cost = max(holder.wake_seconds, holder.start_seconds) if claim.stops_worker else holder.wake_seconds
    if not claim.hurried:
        return TUNING.payback * cost
    # Even a hurried turn pays in full for the KV that it lost, or the next would only compute the same again.
    return max(TUNING.hurried_payback * cost, TUNING.payback * min(holder.recompute_seconds, cost))


def outranked_at(holder: TurnInput, claim: Claim) -> float:
    """A holder that is paused before this time would queue ahead of the waiter, and take the turn back."""
    terms = holder.terms
    time = claim.effective_deadline - terms.max_wait + terms.priority * TUNING.priority_seconds
    return time if time < claim.starving_at else claim.starving_at


def step_limit(neighbours: Iterable[Terms]) -> float | None:
    """The time within which a replica's steps should end, so that it keeps no neighbour waiting."""
    return min((step_seconds(terms.max_wait) for terms in neighbours), default=None)


def step_seconds(max_wait: float) -> float:
    """For how long something that cannot be interrupted may keep a model with this maxWait waiting."""
    return max(TUNING.step_share * max_wait, TUNING.least_step_seconds)


def is_batch(max_wait: float, others_max_wait: float) -> bool:
    """True if a model with the first maxWait is batch work beside a model with the second."""
    return max_wait >= TUNING.batch_ratio * others_max_wait


def _lingers_until(holder: TurnInput, claim: Claim) -> float:
    """An idle holder keeps its turn for a moment, because a gap between two requests is not worth a swap."""
    if holder.serving_since is None:
        return -math.inf
    if is_batch(claim.max_wait, holder.terms.max_wait):
        return min(holder.since + TUNING.batch_linger_seconds, claim.due)
    # A request that came as the holder's last one ended is a client changing models, and is not held up.
    if holder.since <= claim.since + TUNING.linger_seconds:
        return -math.inf
    return min(holder.since + TUNING.linger_seconds, claim.due)
