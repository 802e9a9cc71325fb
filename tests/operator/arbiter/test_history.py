"""What the arbiter learns of a replica from its reports."""

import asyncio
from dataclasses import replace

import pytest

from hotseat_engine.contract import PROTOCOL, Demand, Report, State
from hotseat_operator.arbiter import fleet as fleets
from hotseat_operator.arbiter.history import History
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.usage import MISS_SECONDS
from tests.operator.arbiter.world import World
from tests.operator.sizes import footprint

RECORD = ReplicaRecord("a", "a", ("gpu",), Terms(max_wait=2), None, model="default/a")


def report(state, requests=1, waited=0.0, **fields):
    demand = Demand(requests, 100 * requests, waited=waited)
    return Report(PROTOCOL, "i", state, {}, demand, footprint(50), **{"loaded": True} | fields)


def waited(history, start, seconds, **fields):
    history.hear(report(State.ASLEEP, **fields), 2, start)
    history.hear(report(State.AWAKE, serving=True), 2, start + seconds)


def test_only_waits_past_max_wait_are_misses_and_they_lapse():
    history = History(0)
    waited(history, 0, 50, loaded=False)
    for start, seconds in [(60, 2.1), (70, 3), (80, 3)]:
        waited(history, start, seconds)
    assert (history.usage(90).misses, history.usage(90).keeps_missing) == (2, False)
    waited(history, 90, 3)
    assert history.usage(95).keeps_missing
    assert history.usage(95 + MISS_SECONDS).misses == 0


def test_one_wait_that_never_ends_is_enough():
    history = History(0)
    history.hear(report(State.ASLEEP), 2, 0)
    assert [history.usage(now).keeps_missing for now in (10, 100)] == [False, True]


def test_demand_is_the_share_of_time_with_requests_and_a_sibling_takes_it_over():
    history = History(0)
    for start in range(0, 400, 4):
        history.hear(report(State.AWAKE, serving=True), 2, start)
        history.hear(report(State.AWAKE, 0, serving=True), 2, start + 1)
    assert history.usage(400).busy == pytest.approx(0.25, abs=0.01)
    assert history.usage(600).busy_now < 0.01
    successor = History(400, history).usage(400)
    assert (successor.busy, successor.age) == (pytest.approx(0.25, abs=0.01), 0)


@pytest.mark.parametrize(
    ("state", "grant", "wake", "start"), [(State.ASLEEP, 35, 1.5, 0), (State.STOPPED, 0, 2.5, 9)]
)
def test_a_turn_has_to_pay_for_its_copy_and_prefill_but_not_for_a_workers_start(state, grant, wake, start):
    replica = ReplicaState(RECORD, lambda order: None, 0)
    replica.hear(report(state), 0)
    replica.plan(replica.turn_input(grant), 71, 0)
    replica.hear(report(State.AWAKE), 8.5)
    replica.hear(report(State.AWAKE, serving=True, wake_seconds=9, copy_rate=25), 9)
    assert (replica.turn_input(71).wake_seconds, replica.turn_input(71).start_seconds) == (wake, start)


async def test_the_fleet_tells_of_a_replica_that_keeps_missing(monkeypatch):
    monkeypatch.setattr(fleets, "_REVIEW_SECONDS", 0.01)
    told = asyncio.Event()
    async with fleets.Fleet.running(World()) as fleet:
        fleet.subscribe(lambda gpu, names: "a" in names and told.set())
        fleet.set_gpu("gpu", 100)
        fleet.set_replica(RECORD)
        assert fleet.max_wait_missed("a") is None
        fleet._arbiters["gpu"].hear("a", report(State.ASLEEP, waited=100))
        await told.wait()
        assert fleet.max_wait_missed("a").reason == "MaxWaitMissed"
        fleet.set_replica(replace(RECORD, name="successor"))
        assert fleet.usage("successor").busy > 0.5
        assert fleet.usage("unknown").busy == 0
