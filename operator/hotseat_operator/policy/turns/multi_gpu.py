"""Turns on GPUs that are tied together by *wide* replicas, which have several GPUs and compute alone on them.

One pass down one line of all waiters settles which wide replicas have a turn, so no two GPUs can disagree,
and nobody holds one GPU while waiting for another. Each GPU's bytes are then dealt by `plan`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hotseat_engine.contract import Demand
from hotseat_operator.policy.turns.plan import BATCH_LINGER_SECONDS, LINGER_SECONDS, PAYBACK, Plan, plan
from hotseat_operator.policy.turns.queue import due_alone
from hotseat_operator.policy.turns.turn_input import TurnInput, used


@dataclass(frozen=True)
class Snapshot:
    capacity: int
    contenders: list[TurnInput]


def plan_together(
    snapshots: Mapping[str, Snapshot], spans: Mapping[str, tuple[str, ...]], now: float
) -> dict[str, Plan]:
    """`spans` has each wide replica's GPUs. One that is missing from a GPU's snapshot starts no turn."""
    return _Round(snapshots, spans, now).plan()


class _Round:
    def __init__(self, snapshots: Mapping[str, Snapshot], spans: Mapping[str, tuple[str, ...]], now: float):
        self._snapshots, self._spans, self._now = snapshots, spans, now
        self._again_at = math.inf
        # The wide replica that has each GPU's turn, and the one-GPU replicas that have a turn otherwise.
        self._owners: dict[str, TurnInput] = {}
        self._holders: dict[str, list[TurnInput]] = defaultdict(list)
        self._line: list[tuple[TurnInput, tuple[str, ...]]] = []
        # GPUs that are kept for a wide waiter that is due, and those who may start no turn for that.
        self._closed: set[str] = set()
        self._barred: set[str] = set()
        # What a wide replica's ranks can fill: the least of its grants.
        self._filled: dict[str, int] = {}
        parts: dict[str, list[TurnInput]] = defaultdict(list)
        pinned = set()
        for gpu, snapshot in snapshots.items():
            for each in snapshot.contenders:
                if each.name in spans:
                    parts[each.name].append(each)
                elif each.kept >= each.floor:
                    self._holders[gpu].append(each)
                elif each.busy and each.floor <= snapshot.capacity:
                    self._line.append((each, (gpu,)))
                if each.terms.always_awake and each.busy and each.name not in spans:
                    pinned.add(gpu)
        for name in sorted(parts):
            gpus, least = spans[name], min(parts[name], key=lambda part: part.kept)
            if any(part.serving_since is None for part in parts[name]):
                least = replace(least, serving_since=None)
            self._filled[name] = least.kept
            whole = len(parts[name]) == len(gpus) and pinned.isdisjoint(gpus)
            whole = whole and all(least.floor <= snapshots[gpu].capacity for gpu in gpus)
            has_turn = least.kept >= least.floor and (whole or least.serving_since is not None)
            if has_turn and self._owners.keys().isdisjoint(gpus):
                self._owners |= dict.fromkeys(gpus, least)
            elif least.busy and whole:
                self._line.append((replace(least, since=min(part.since for part in parts[name])), gpus))

    def plan(self) -> dict[str, Plan]:
        # GPUs that a one-GPU replica further ahead is waiting for.
        claimed: set[str] = set()
        for waiter, gpus in sorted(self._line, key=lambda pair: self._order(pair[0])):
            if waiter.name in self._spans:
                self._try_wide(waiter, gpus, first=(claimed | self._closed).isdisjoint(gpus))
            elif gpus[0] in self._closed:
                self._barred.add(waiter.name)
            else:
                claimed.update(gpus)
                owner = self._owners.get(gpus[0])
                if owner and self._has_come(self._gives_way_at(owner, waiter)):
                    self._pause(owner)
        plans = {}
        for gpu, snapshot in self._snapshots.items():
            owner = self._owners.get(gpu)
            contenders = [self._as_dealt(each, owner) for each in snapshot.contenders]
            planned = plan(snapshot.capacity, contenders, self._now)
            plans[gpu] = Plan(planned.grants, min(planned.again_at, self._again_at), planned.reasons)
        return plans

    def _order(self, waiter: TurnInput) -> tuple[bool, float, str]:
        starving = self._has_come(waiter.starving_at)
        return not starving, waiter.starving_at if starving else waiter.rank, waiter.name

    def _try_wide(self, waiter: TurnInput, gpus: tuple[str, ...], *, first: bool) -> None:
        """It starts if it is first in line on all its GPUs, and all who have a turn there can give way."""
        owners = [self._owners[gpu] for gpu in gpus if gpu in self._owners]
        others = [*owners, *(each for gpu in gpus if gpu not in self._owners for each in self._holders[gpu])]
        ready_at = max((self._gives_way_at(each, waiter) for each in others), default=-math.inf)
        if first and self._has_come(ready_at):
            for owner in owners:
                self._pause(owner)
            self._owners |= dict.fromkeys(gpus, waiter)
            self._closed.update(gpus)
            return
        # New turns behind it would keep its GPUs from ever being free at the same time.
        outranks_at = (waiter.outranks_at(each) for each in others if each.busy)
        # But a load may take minutes, for which its other GPUs should not stand idle.
        loading = any(each.demand.load and each.serving_since is None for each in others)
        if self._has_come(waiter.starving_at if loading else max([due_alone(waiter), *outranks_at])):
            self._closed.update(gpus)

    def _gives_way_at(self, holder: TurnInput, waiter: TurnInput) -> float:
        due = due_alone(waiter)
        if not holder.busy:
            batch = waiter.is_batch_beside(holder)
            lingers = batch or holder.since > waiter.since + LINGER_SECONDS
            until = holder.since + (BATCH_LINGER_SECONDS if batch else LINGER_SECONDS)
            return min(until, due) if lingers and holder.serving_since is not None else -math.inf
        if holder.terms.always_awake or holder.serving_since is None:
            return math.inf
        paid = holder.serving_since + PAYBACK * holder.wake_seconds
        soonest = min(due, paid) if holder.is_batch_beside(waiter) else max(due, paid)
        return max(soonest, waiter.outranks_at(holder))

    def _pause(self, owner: TurnInput) -> None:
        for gpu in self._spans[owner.name]:
            self._owners.pop(gpu, None)

    def _as_dealt(self, each: TurnInput, owner: TurnInput | None) -> TurnInput:
        """One that may have no turn is shown to `plan` as idle, with no more than its weights."""
        may_share = owner is None and each.name not in self._spans and each.name not in self._barred
        if may_share or (owner and owner.name == each.name):
            return each
        footprint = each.footprint
        resting = used(footprint, min(footprint.dozing, footprint.minimum - 1))
        grant = min(each.grant, resting, self._filled.get(each.name, resting))
        if not each.busy:
            return each if grant == each.grant else replace(each, grant=grant)
        terms = each.terms
        if terms.always_awake or terms.stop_after is not None:
            terms = replace(terms, always_awake=False, stop_after=None)
        return replace(each, grant=grant, demand=Demand(), terms=terms)

    def _has_come(self, time: float) -> bool:
        """If it has not, the plan is made again then."""
        if self._now < time < self._again_at:
            self._again_at = time
        return time <= self._now
