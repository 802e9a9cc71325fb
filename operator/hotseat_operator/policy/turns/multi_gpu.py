"""Turns on GPUs that are tied together by replicas with several GPUs.

Such a replica computes alone on its GPUs, and is their *owner* while it has a turn. One pass down one queue
of all waiters settles the owners, so no two GPUs can disagree, and no replica holds one GPU while it waits
for another. `plan` then shares out the bytes of each GPU.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from hotseat_engine.contract import Demand
from hotseat_operator.policy.turns.plan import Plan, plan
from hotseat_operator.policy.turns.queue import due_alone
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.turn_input import TurnInput
from hotseat_operator.policy.turns.yielding import Claim, outranked_at, yield_time

# The GPUs of each replica that has several, by the replica's name.
Spans = Mapping[str, tuple[str, ...]]
_NO_DEMAND = Demand()


@dataclass(frozen=True)
class GpuSnapshot:
    """One GPU's room, and the replicas that share it."""

    capacity: int
    replicas: list[TurnInput]


def plan_together(snapshots: Mapping[str, GpuSnapshot], spans: Spans, now: float) -> dict[str, Plan]:
    """Plans each GPU. A replica that is missing from the snapshot of one of its GPUs starts no turn."""
    roles = _assign_roles(snapshots, spans)
    ownership = _Ownership(roles, spans, now)
    for waiter, gpus in sorted(roles.waiters, key=lambda pair: _sort_key(pair[0], now)):
        if waiter.name in spans:
            ownership.consider_multi_gpu(waiter, gpus)
        else:
            ownership.consider_single_gpu(waiter, gpus[0])
    # The order of the queue changes when a waiter begins to starve.
    starving_times = [time for waiter, _ in roles.waiters if (time := waiter.starving_at) > now]
    again_at = min(starving_times + ownership.replan_times, default=math.inf)
    return {gpu: ownership.plan_gpu(gpu, snapshot, again_at) for gpu, snapshot in snapshots.items()}


class _Roles(msgspec.Struct, frozen=True):
    """Where each replica stands before the plan changes any turn."""

    # The owner of each GPU that has one.
    owners: dict[str, TurnInput]
    # The single-GPU replicas that have a turn on each GPU, busy or not.
    holders: dict[str, list[TurnInput]]
    # Each waiter, with the GPUs that it needs.
    waiters: list[tuple[TurnInput, tuple[str, ...]]]
    # The bytes that every rank of a multi-GPU replica fills: the smallest of the replica's grants.
    filled: dict[str, int]


def _assign_roles(snapshots: Mapping[str, GpuSnapshot], spans: Spans) -> _Roles:
    owners: dict[str, TurnInput] = {}
    holders: dict[str, list[TurnInput]] = {gpu: [] for gpu in snapshots}
    waiters: list[tuple[TurnInput, tuple[str, ...]]] = []
    # A multi-GPU replica appears in the snapshot of each of its GPUs, once for each rank.
    ranks_of: dict[str, list[TurnInput]] = {}
    # These GPUs have an alwaysAwake single-GPU replica, so no replica can become their owner.
    pinned = set()
    for gpu, snapshot in snapshots.items():
        for replica in snapshot.replicas:
            if replica.name in spans:
                ranks_of.setdefault(replica.name, []).append(replica)
                continue
            if replica.kept >= replica.floor:
                holders[gpu].append(replica)
            elif replica.busy and replica.floor <= snapshot.capacity:
                waiters.append((replica, (gpu,)))
            if replica.terms.always_awake and replica.busy:
                pinned.add(gpu)

    filled = {}
    for name, ranks in sorted(ranks_of.items()):
        replica, gpus = _as_one(ranks), spans[name]
        filled[name] = replica.kept
        can_start = (
            len(ranks) == len(gpus)
            and pinned.isdisjoint(gpus)
            and all(replica.floor <= snapshots[gpu].capacity for gpu in gpus)
        )
        has_turn = replica.kept >= replica.floor and (can_start or replica.serving_since is not None)
        if has_turn and owners.keys().isdisjoint(gpus):
            owners |= dict.fromkeys(gpus, replica)
        elif replica.busy and can_start:
            waiters.append((replace(replica, since=min(rank.since for rank in ranks)), gpus))
    return _Roles(owners, holders, waiters, filled)


def _as_one(ranks: list[TurnInput]) -> TurnInput:
    """A multi-GPU replica holds what its smallest rank holds, and serves only if every rank does."""
    smallest = min(ranks, key=lambda rank: rank.kept)
    if any(rank.serving_since is None for rank in ranks):
        return replace(smallest, serving_since=None)
    return smallest


def _sort_key(waiter: TurnInput, now: float) -> tuple[int, bool, float, str]:
    """Starving waiters go first, then the others by their effective deadlines, and last those with lines."""
    if (starving_at := waiter.starving_at) <= now:
        return -waiter.work, False, starving_at, waiter.name
    return -waiter.work, True, waiter.effective_deadline, waiter.name


class _Ownership:
    """Tracks which replica owns each GPU, while the waiters are considered in the order of the queue.

    Afterwards `plan_gpu` hides from `plan` the demand of every replica that may not run on a GPU.
    """

    def __init__(self, roles: _Roles, spans: Spans, now: float) -> None:
        # The future times at which a decision of this pass could come out otherwise.
        self.replan_times: list[float] = []
        self._roles, self._spans, self._now = roles, spans, now
        self._owners = dict(roles.owners)
        # A single-GPU waiter that was considered earlier is waiting for each of these GPUs.
        self._awaited: set[str] = set()
        # These GPUs are kept for a multi-GPU waiter, so no waiter behind it may start a turn there.
        self._reserved: set[str] = set()
        # These single-GPU waiters found their GPU reserved.
        self._barred: set[str] = set()
        # Busy replicas were paused for these waiters.
        self._started_by_pause: set[str] = set()
        # Why each waiter is held back. A later waiter may yet pause the owner that was in its way.
        self._wait_reasons: dict[str, Reason] = {}

    def consider_single_gpu(self, waiter: TurnInput, gpu: str) -> None:
        """Ends the owner's turn on all its GPUs, if the owner yields to this waiter."""
        if gpu in self._reserved:
            self._barred.add(waiter.name)
            self._wait_reasons[waiter.name] = Reason.QUEUED
            return
        self._awaited.add(gpu)
        if owner := self._owners.get(gpu):
            time, reason = yield_time(owner, Claim.of(waiter, due_alone(waiter, [owner])))
            if time > self._now:
                self.replan_times.append(time)
                self._wait_reasons[waiter.name] = reason
            else:
                self._end_turns([owner], waiter)

    def consider_multi_gpu(self, waiter: TurnInput, gpus: tuple[str, ...]) -> None:
        """Makes the waiter the owner, if it is first in the queue on all its GPUs and every holder yields."""
        holders = [self._owners[gpu] for gpu in gpus if gpu in self._owners]
        holders += [holder for gpu in gpus if gpu not in self._owners for holder in self._roles.holders[gpu]]
        claim = Claim.of(waiter, due_alone(waiter, [holder for holder in holders if holder.busy]))
        reason = Reason.QUEUED
        if self._awaited.isdisjoint(gpus) and self._reserved.isdisjoint(gpus):
            time, reason = max((yield_time(each, claim) for each in holders), default=(-math.inf, reason))
            if time <= self._now:
                self._end_turns(holders, waiter)
                self._owners |= dict.fromkeys(gpus, waiter)
                self._reserved.update(gpus)
                return
            self.replan_times.append(time)
        self._wait_reasons[waiter.name] = reason
        reserve_at = math.inf if claim.lines else _reserve_at(claim, holders)
        if reserve_at > self._now:
            self.replan_times.append(reserve_at)
        else:
            self._reserved.update(gpus)

    def plan_gpu(self, gpu: str, snapshot: GpuSnapshot, again_at: float) -> Plan:
        """Shares out one GPU's bytes among the replicas that may run there."""
        owner = self._owners.get(gpu)
        replicas, reasons = [], {}
        for replica in snapshot.replicas:
            if self._may_run(replica.name, owner):
                replicas.append(replica)
                continue
            replicas.append(_as_idle(replica, self._roles.filled.get(replica.name)))
            if replica.busy and replica.kept >= replica.floor:
                reasons[replica.name] = self._wait_reasons.get(replica.name, Reason.PAUSED_FOR_WAITER)
            elif replica.busy:
                reasons[replica.name] = self._wait_reasons.get(replica.name, Reason.NO_ROOM)
        # Ranks fill alike, so weights that were prefetched on one GPU would only be taken back.
        planned = plan(snapshot.capacity, replicas, self._now, prefetches=False)
        reasons |= planned.reasons
        for name in self._started_by_pause:
            if reasons.get(name) in (Reason.FITS, Reason.AFTER_STOP):
                reasons[name] = Reason.AFTER_PAUSE
        return Plan(planned.grants, min(planned.again_at, again_at), reasons)

    def _may_run(self, name: str, owner: TurnInput | None) -> bool:
        if owner:
            return name == owner.name
        return name not in self._spans and name not in self._barred

    def _end_turns(self, holders: list[TurnInput], waiter: TurnInput) -> None:
        """Takes all their GPUs from the owners among these holders. `plan_gpu` deals with the others."""
        for holder in holders:
            for gpu in self._spans.get(holder.name, ()):
                self._owners.pop(gpu, None)
            if holder.busy:
                self._started_by_pause.add(waiter.name)


def _reserve_at(claim: Claim, holders: list[TurnInput]) -> float:
    """When a multi-GPU waiter stops new turns on its GPUs, which might otherwise never be free together."""
    # A load may take minutes, and the waiter's other GPUs should not stand idle for that long.
    if any(holder.demand.load and holder.serving_since is None for holder in holders):
        return claim.starving_at
    return max([claim.due, *(outranked_at(holder, claim) for holder in holders if holder.busy)])


def _as_idle(replica: TurnInput, filled: int | None) -> TurnInput:
    """The replica with no demand and no more than its weights, so that `plan` gives it no turn."""
    grant = min(replica.grant, replica.resting if filled is None else min(replica.resting, filled))
    if not replica.busy:
        return replica if grant == replica.grant else replace(replica, grant=grant)
    terms = replica.terms
    if terms.always_awake or terms.stop_after is not None:
        terms = replace(terms, always_awake=False, stop_after=None)
    return replace(replica, grant=grant, demand=_NO_DEMAND, terms=terms)
