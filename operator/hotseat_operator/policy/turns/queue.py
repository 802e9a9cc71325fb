"""The line of waiters on one GPU: in which order they get their turns, and when each has to begin."""

import heapq
import math
from dataclasses import dataclass
from operator import attrgetter

from hotseat_operator.policy.turns.turn_input import TurnInput

# A pause begins this early, for the step in progress and the two ledger writes.
HANDOVER_SECONDS = 0.1
# A wake is given this share of maxWait in hand, since requests go on arriving while it copies.
PAIR_MARGIN = 0.02
# Among more than two busy models a wake meets others' copies and prefills. It is then given this share of
# maxWait in hand, and its own prefill is taken to last this many times as long as the last did.
_MARGIN, _SLOWDOWN = 0.15, 1.5
# In a line, a turn is taken to hold its seat for this many times its wake.
_TURN = 1.5
# A waiter that is put off waits at most this many maxWaits more.
MOST_DELAY = 10.0
# One that was put off goes at once, if those still on time need no more than this share of maxWait.
_SHORT_LINE = 0.3
# A worker's start is taken to last this long until it has been measured.
_START_SECONDS = 10.0
# Until their deadlines are this near, waiters keep their order, however long their prefills.
_NEAR_SECONDS = 60.0


@dataclass(slots=True)
class QueueEntry:
    waiter: TurnInput
    # Lower goes first.
    order: tuple[bool, float]
    # When it should be serving, and how long before that its turn has to begin.
    deadline: float
    lead: float
    # How long its turn holds up the next in line.
    spacing: float
    # By how much it may be put off. 0 once it has been.
    delay: float
    put_off: bool = False
    # When its turn must begin, for it and all behind it to serve by their deadlines.
    due: float = math.inf


_ORDER = attrgetter("order")


def order_waiters(
    waiters: list[TurnInput], holders: list[TurnInput], seats: int, now: float
) -> list[QueueEntry]:
    """Who must have its weights first goes first. `seats` is how many turns waiters can expect to share."""
    if not waiters:
        return []
    crowd = len(waiters) + len(holders) > 2
    margin, slowdown = (_MARGIN, _SLOWDOWN) if crowd else (PAIR_MARGIN, 1.0)
    heaviest = max(each.weight for each in (*waiters, *holders))
    lowest = min(each.terms.priority for each in waiters)
    line = []
    for each in waiters:
        (copy, rest), max_wait, starving_at = each.next_wake, each.terms.max_wait, each.starving_at
        deadline = min(each.deadline, starving_at)
        lead = copy + HANDOVER_SECONDS + slowdown * rest + margin * max_wait
        prefill = min(slowdown * rest, max_wait) if each.has_worker and deadline < now + _NEAR_SECONDS else 0
        # Only for the sake of a model with more at stake, so that equals are served in turn.
        delay = min(heaviest / each.weight - 1, MOST_DELAY) * max_wait if each.terms.priority == lowest else 0
        place = QueueEntry(
            waiter=each,
            order=(starving_at > now, each.rank - prefill),
            deadline=deadline,
            lead=min(lead, max_wait),
            spacing=max(copy, (copy + rest) * (_TURN if each.has_worker else 1) / seats),
            delay=min(delay, starving_at - deadline),
        )
        # A start cannot be paused, so one that is late in any case would cost a crowd a seat for nothing.
        slow = crowd and not each.has_worker and deadline < now + (each.start_seconds or _START_SECONDS)
        if slow or (len(waiters) > 1 and deadline < now + copy):
            _put_off(place)
        line.append(place)
    line.sort(key=_ORDER)
    _shed(line, now + sum(each.wake_seconds for each in holders if each.serving_since is None))
    line.sort(key=_ORDER)
    behind = math.inf
    for place in reversed(line):
        place.due = behind = min(place.deadline - place.lead, behind - place.spacing)
    _let_one_in(line, now)
    return line


def due_alone(waiter: TurnInput) -> float:
    """When its turn has to begin if no other waits."""
    max_wait = waiter.terms.max_wait
    lead = sum(waiter.next_wake) + HANDOVER_SECONDS + PAIR_MARGIN * max_wait
    return min(waiter.deadline, waiter.starving_at) - min(lead, max_wait)


def _put_off(place: QueueEntry) -> None:
    """A late turn at the head of the line would make all others late too, and they in turn the next."""
    if place.delay > 0:
        place.order = place.order[0], place.order[1] + place.delay
        place.deadline, place.delay, place.put_off = place.deadline + place.delay, 0.0, True


def _shed(line: list[QueueEntry], start: float) -> None:
    """Where not all can be on time, puts off those with the least at stake (as Moore and Hodgson do)."""
    ahead: list[tuple[float, int]] = []
    for index, place in enumerate(line):
        if not place.put_off:
            if place.delay > 0:
                heapq.heappush(ahead, (place.waiter.weight, -index))
            latest = place.deadline - place.lead + _MARGIN * place.waiter.terms.max_wait
            if start > latest and index and ahead:
                lightest = line[-heapq.heappop(ahead)[1]]
                _put_off(lightest)
                start -= lightest.spacing
        start += place.spacing


def _let_one_in(line: list[QueueEntry], now: float) -> None:
    """Brings the first that was put off to the head again, if that makes nobody late."""
    first = next((index for index, place in enumerate(line) if place.put_off), None)
    if first is None:
        return
    place = line[first]
    on_time = [each for each in line if not each.put_off]
    pressing = sum(each.spacing for each in on_time if each.due < now + place.waiter.terms.max_wait)
    harmless = first == 0 or line[0].due > now + place.spacing
    if harmless and pressing <= _SHORT_LINE * place.waiter.terms.max_wait:
        if place.waiter.has_worker:
            place.due = min(place.due, place.waiter.deadline - place.lead)
        line.insert(0, line.pop(first))
