"""The queue of waiters on one GPU: the order of their turns, and when each turn has to begin.

The order is earliest deadline first. In an overload that order would make every waiter late, so the least
urgent waiters are *deferred*: they get a later deadline, and the others keep theirs.
"""

import heapq
import math
from dataclasses import dataclass
from operator import attrgetter

from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput


@dataclass(slots=True)
class QueueEntry:
    """A waiter's place in the queue. Only `order_waiters` changes an entry, while it builds the queue."""

    waiter: TurnInput
    # The lower key goes first. Its first part is False for a starving waiter.
    sort_key: tuple[bool, float]
    # When the waiter should be serving, and how long before that its turn has to begin.
    deadline: float
    lead: float
    # How long its turn holds up the next waiter.
    spacing: float
    # By how many seconds it may be deferred. This is 0 once it has been.
    max_delay: float
    deferred: bool = False
    # When its turn has to begin, so that it and all waiters behind it serve by their deadlines.
    due: float = math.inf


_SORT_KEY = attrgetter("sort_key")
_URGENCY = attrgetter("urgency")


def order_waiters(waiters: list[TurnInput], holders: list[TurnInput], now: float) -> list[QueueEntry]:
    if not waiters:
        return []
    queue = _entries(waiters, holders, now)
    queue.sort(key=_SORT_KEY)
    _defer_least_urgent(queue, start=now)
    queue.sort(key=_SORT_KEY)
    _set_due_times(queue)
    _advance_one_deferred(queue, now)
    return queue


def due_alone(waiter: TurnInput, holders: list[TurnInput]) -> float:
    """When the pause of these holders has to begin, if no other replica waits."""
    max_wait = waiter.terms.max_wait
    copy, prefill = waiter.next_wake
    lead = _handover(holders) + copy + prefill + TUNING.margin * max_wait
    return min(waiter.deadline, waiter.starving_at) - min(lead, max_wait)


def _handover(holders: list[TurnInput]) -> float:
    """The time from a pause until the waiter gets its grant, if it is the slowest holder that is paused."""
    return TUNING.handover_seconds + max([holder.pause_seconds for holder in holders], default=0.0)


def _entries(waiters: list[TurnInput], holders: list[TurnInput], now: float) -> list[QueueEntry]:
    """Estimates each waiter's wake, and defers the waiters that will be late whatever the order."""
    contended = len(waiters) + len(holders) > TUNING.contended_above
    margin = TUNING.contended_margin if contended else TUNING.margin
    top_urgency = max(map(_URGENCY, waiters + holders))
    lowest_priority = min({waiter.terms.priority for waiter in waiters})
    handover, entries = _handover(holders), []
    for waiter in waiters:
        max_wait, starving_at = waiter.terms.max_wait, waiter.starving_at
        deadline = min(waiter.deadline, starving_at)
        copy, prefill = waiter.next_wake
        lead = min(handover + copy + prefill + margin * max_wait, max_wait)
        spacing = _spacing(waiter, handover, copy, prefill, turns=len(holders))

        # A waiter is deferred only for a more urgent model, so that equals are served in order.
        max_delay = 0.0
        if waiter.terms.priority == lowest_priority:
            max_waits = min((top_urgency / waiter.urgency) ** 2 - 1, TUNING.max_deferral)
            max_delay = min(max_waits * max_wait, starving_at - deadline)

        sort_key = starving_at > now, waiter.effective_deadline
        entry = QueueEntry(waiter, sort_key, deadline, lead, spacing, max_delay)
        # A worker's start cannot be paused, so a late one would take a turn from the others for nothing.
        starts_late = (
            contended
            and not waiter.has_worker
            and deadline < now + (waiter.start_seconds or TUNING.default_start_seconds)
        )
        if starts_late or (deadline < now + copy and len(waiters) > 1):
            _defer(entry)
        entries.append(entry)
    return entries


def _spacing(waiter: TurnInput, handover: float, copy: float, prefill: float, turns: int) -> float:
    """How long a wake holds up the next, on a GPU that has this many turns at a time."""
    if not waiter.has_worker:
        return max(copy, (copy + prefill) / max(turns, 1))
    if turns < 2:
        return handover + (copy + prefill) * (1 + TUNING.hurried_payback)
    # Copies go one at a time. One turn goes on computing, and the others overlap the rest of their wakes.
    return copy + (handover + prefill) / (turns - 1)


def _defer(entry: QueueEntry) -> None:
    """Moves a waiter back as far as it may go. A late turn at the head would make all the others late too."""
    if entry.max_delay > 0:
        entry.sort_key = entry.sort_key[0], entry.sort_key[1] + entry.max_delay
        entry.deadline += entry.max_delay
        entry.max_delay, entry.deferred = 0.0, True


def _defer_least_urgent(queue: list[QueueEntry], start: float) -> None:
    """Whenever a waiter would be late, defers the least urgent one so far (Moore and Hodgson's algorithm)."""
    deferrable: list[tuple[float, int]] = []
    for index, entry in enumerate(queue):
        if not entry.deferred:
            if entry.max_delay > 0:
                heapq.heappush(deferrable, (entry.waiter.urgency, -index))
            latest = entry.deadline - entry.lead + TUNING.contended_margin * entry.waiter.terms.max_wait
            if start > latest and index and deferrable:
                least_urgent = queue[-heapq.heappop(deferrable)[1]]
                _defer(least_urgent)
                start -= least_urgent.spacing
        start += entry.spacing


def _set_due_times(queue: list[QueueEntry]) -> None:
    """Works back from the end of the queue, so that each waiter leaves time for the waiters behind it."""
    next_due = math.inf
    for entry in reversed(queue):
        for_itself, for_the_next = entry.deadline - entry.lead, next_due - entry.spacing
        entry.due = next_due = for_itself if for_itself < for_the_next else for_the_next


def _advance_one_deferred(queue: list[QueueEntry], now: float) -> None:
    """Brings the first deferred waiter back to the head, if that makes no other waiter late.

    One that has to start a worker stays where it is, since nothing could end its turn for seconds.
    """
    index = next((at for at, entry in enumerate(queue) if entry.deferred and entry.waiter.has_worker), None)
    if index is None:
        return
    entry, max_wait = queue[index], queue[index].waiter.terms.max_wait
    if index and queue[0].due <= now + entry.spacing:
        return
    pressing = sum(other.spacing for other in queue if not other.deferred and other.due < now + max_wait)
    if pressing <= TUNING.short_queue_share * max_wait:
        entry.due = min(entry.due, entry.waiter.deadline - entry.lead)
        queue.insert(0, queue.pop(index))
