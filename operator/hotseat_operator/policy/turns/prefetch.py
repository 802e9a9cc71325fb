"""Wakes ahead: copies the weights that will be needed next into memory that no request needs.

A copy cannot be interrupted, so it goes in parts that take no longer than a step may.
"""

import math

from hotseat_operator.policy.turns.memory_plan import MemoryPlan, Offer
from hotseat_operator.policy.turns.queue import QueueEntry
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput, used
from hotseat_operator.policy.turns.yielding import is_batch, step_seconds


def prefetch(memory: MemoryPlan, queue: list[QueueEntry], replicas: list[TurnInput], now: float) -> float:
    """Refills the next waiter's weights or, if nobody waits, the likeliest sleeper's.

    Returns when to plan again, if it is too early for that.
    """
    waiter = next((entry.waiter for entry in queue if entry.waiter.name not in memory.holders), None)
    taker = waiter or _likeliest_sleeper(memory, now)
    if taker is None or not _can_refill(memory, taker):
        return math.inf
    if any(memory.grants[name] < holder.wanted for name, holder in memory.holders.items()):
        return math.inf
    shortest_wait = min([replica.terms.max_wait for replica in replicas])
    part_seconds = step_seconds(shortest_wait)

    if waiter is None:
        ready_at, offers = _quiet_at(memory, now), _spare_kv(memory)
    elif is_batch(waiter.terms.max_wait, shortest_wait):
        return math.inf
    else:
        # Its turn would take these bytes anyway.
        ready_at, offers = waiter.resized_at + part_seconds, memory.unused
    if ready_at > now:
        return ready_at
    held, part = memory.grants[taker.name], int(part_seconds * taker.copy_rate)
    goal = used(taker.footprint, min(held + part, taker.resting))
    memory.refill(taker, goal, min(_least(taker), part // 2), offers)
    return now + part_seconds if held < memory.grants[taker.name] < taker.resting else math.inf


def _likeliest_sleeper(memory: MemoryPlan, now: float) -> TurnInput | None:
    """The warmest of the idle replicas that have had requests lately, and lack weights."""
    warm_since = now - TUNING.cold_seconds
    warm = (each for each in reversed(memory.idle) if each.since > warm_since and each.warmth > -math.inf)
    return next((sleeper for sleeper in warm if _can_refill(memory, sleeper)), None)


def _can_refill(memory: MemoryPlan, replica: TurnInput) -> bool:
    """True if it has a worker that lacks weights, and this plan has taken nothing from it."""
    grant = memory.grants[replica.name]
    if not grant or grant != replica.grant or not replica.has_worker or not replica.copy_rate:
        return False
    return replica.resting - grant >= _least(replica)


def _least(replica: TurnInput) -> int:
    return math.ceil(TUNING.least_prefetch_share * replica.footprint.weights)


def _quiet_at(memory: MemoryPlan, now: float) -> float:
    """When the GPU has been quiet for long enough. Until then, a refill might be taken back at once."""
    if any(holder.serving_since is None and holder.demand.any for holder in memory.holders.values()):
        return math.inf
    grants = memory.grants
    sleepers = (each for each in memory.idle if grants[each.name] < each.floor)
    changed_at = max(each.resized_at if grants[each.name] == each.grant else now for each in sleepers)
    return changed_at + TUNING.quiet_seconds


def _spare_kv(memory: MemoryPlan) -> list[Offer]:
    """Idle replicas stay awake, and holders keep room for twice their requests' KV."""
    holders = memory.holders.values()
    return [(each, each.floor) for each in memory.idle] + [
        (each, max(each.footprint.awake(2 * each.demand.tokens), each.wanted)) for each in holders
    ]
