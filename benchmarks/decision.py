"""How long one decision takes with 100 replicas on a GPU, and how long the arbiter's whole round takes.

Times are those of the CPU, so that other work on the machine matters little.
"""

import asyncio
import random
import statistics
import time

import msgspec

from hotseat_engine.contract import PROTOCOL, Demand, Footprint, Holding, Report
from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.arbiter import Arbiter
from hotseat_operator.arbiter.ledger import Entry, Ledger
from hotseat_operator.arbiter.platform import Lease, ReplicaRecord
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.multi_gpu import GpuSnapshot, plan_together
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.turn_input import TurnInput

REPLICAS, RUNS, NOW = 100, 300, 10_000.0
MiB = 2**20
# Replicas that serve, that are awake and idle, and that wait; for how long; and the servers' priority.
CASES = {
    "3 serving, 1 waiting": (3, 0, 1, 5.0, 0),
    "3 serving, 97 waiting": (3, 0, 97, 8.0, 0),
    "50 serving, 50 waiting, none due": (50, 0, 50, 0.1, 0),
    "50 serving, 50 overdue": (50, 0, 50, 60.0, 0),
    "50 serving with priority, 50 overdue": (50, 0, 50, 60.0, 100),
    "50 idle, 50 waiting": (0, 50, 50, 1.0, 0),
    "100 serving, all short of KV": (100, 0, 0, 0.0, 0),
}


def snapshot(serving, awake, waiting, waited, priority):
    """A full GPU, with models that all differ in size."""
    dice, replicas = random.Random(0), []
    for index in range(REPLICAS):
        footprint = Footprint(300 * MiB, 0, dice.randrange(900, 1100) * MiB, MiB, 16, 8 * MiB, 2048, 128)
        serves, waits = index < serving, index >= REPLICAS - waiting
        requests = dice.randrange(1, 20) if serves or waits else 0
        replica = TurnInput(
            name=f"m{index}",
            footprint=footprint,
            terms=Terms(priority=priority * serves),
            grant=footprint.awake(4096) if index < serving + awake else footprint.overhead,
            demand=Demand(requests, requests and 1 << (1000 * requests).bit_length()),
            has_worker=True,
            since=NOW - (waited * dice.uniform(0.5, 1) if waits else dice.uniform(2, 4000)),
            serving_since=NOW - 20 if serves else None,
            wake_seconds=0.06,
            copy_rate=20e9,
            prefill_rate=1e6,
        )
        replicas.append(replica)
    return sum(replica.grant for replica in replicas), replicas


class Store:
    """A Lease in memory, so that no network is timed."""

    def __init__(self, ledger):
        self.lease = Lease("u", "1", ledgers.encode(ledger))

    async def read(self, gpu):
        return self.lease

    async def write(self, gpu, lease):
        self.lease = lease
        return lease


async def arbiter_round(capacity, replicas):
    """Every replica has reported since the last round, so that nothing worked out then is of use."""
    entries = {replica.name: Entry("u", replica.grant, replica.grant, 1, "i") for replica in replicas}
    now = NOW - 20
    ledger = Ledger(origin="u@1", term=1, epoch=1, capacity=capacity, replicas=entries)
    arbiter = Arbiter("gpu", capacity, Store(ledger), lambda: now)
    reports = {}
    for replica in replicas:
        serves = replica.serving_since is not None
        arbiter.put_replica(
            ReplicaRecord(replica.name, "u", ("gpu",), replica.terms, None), lambda order: None
        )
        reports[replica.name] = Report(
            PROTOCOL,
            "i",
            replica.footprint.state(replica.grant),
            {"gpu": Holding("u@1", 2, replica.grant, replica.grant)},
            Demand(int(serves)),
            replica.footprint,
            loaded=True,
            serving=serves,
            copy_rate=replica.copy_rate,
        )
        arbiter.hear(replica.name, reports[replica.name])
    await arbiter.step()
    now = NOW
    for replica in replicas:
        demand = msgspec.structs.replace(replica.demand, waited=NOW - replica.since)
        arbiter.hear(replica.name, msgspec.structs.replace(reports[replica.name], demand=demand))
    began = time.thread_time()
    await arbiter.step()
    return time.thread_time() - began


def decision(capacity, replicas):
    """The snapshot is built afresh and timed too, though an arbiter rebuilds only what has changed."""
    facts = [[getattr(replica, name) for name in TurnInput.__match_args__] for replica in replicas]
    began = time.thread_time()
    fresh = [TurnInput(*values) for values in facts]
    planning = time.thread_time()
    plan(capacity, fresh, NOW)
    return time.thread_time() - planning, time.thread_time() - began


def decision_together(capacity, replicas):
    """The first replica is on a second GPU too, and has the turn on both."""
    snapshots = {"a": GpuSnapshot(capacity, replicas), "b": GpuSnapshot(capacity, replicas[:1])}
    began = time.thread_time()
    plan_together(snapshots, {replicas[0].name: ("a", "b")}, NOW)
    return time.thread_time() - began


def spread(seconds):
    return f"{1000 * statistics.median(seconds):.2f}, {1000 * statistics.quantiles(seconds, n=100)[-1]:.2f}"


async def main():
    print("| In ms: median, p99 | Grants changed | `plan` | With a new snapshot | The arbiter's round |")
    print("| --- | --- | --- | --- | --- |")
    for name, case in CASES.items():
        capacity, replicas = snapshot(*case)
        grants = plan(capacity, replicas, NOW).grants
        changed = sum(grants[replica.name] != replica.grant for replica in replicas)
        alone, whole = zip(*(decision(capacity, replicas) for _ in range(RUNS)), strict=True)
        rounds = [await arbiter_round(capacity, replicas) for _ in range(RUNS)]
        print(f"| {name} | {changed} | {spread(alone)} | {spread(whole)} | {spread(rounds)} |")
    crowd = snapshot(1, 0, REPLICAS - 1, 1.0, 0)
    together = [decision_together(*crowd) for _ in range(RUNS)]
    print(f"| 1 serving on two GPUs, 99 waiting | | {spread(together)} | | |")


if __name__ == "__main__":
    asyncio.run(main())
