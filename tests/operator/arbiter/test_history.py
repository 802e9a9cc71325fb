"""What the arbiter learns of a replica from its reports."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import structs

from hotseat_engine.contract import PROTOCOL, Demand, Report, State
from hotseat_operator.arbiter import fleet as fleets
from hotseat_operator.arbiter.history import History
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.usage import MISS_SECONDS, Cause, missing_max_wait
from tests.operator.arbiter.world import World
from tests.operator.sizes import footprint

RECORD = ReplicaRecord("a", "a", ("gpu",), Terms(max_wait=2), None, model="default/a")


def report(state, requests=1, waited=0.0, **fields):
    fields = {"demand": Demand(requests, 100 * requests, waited=waited), "loaded": True} | fields
    return Report(PROTOCOL, "i", state, footprint=footprint(50), **fields)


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


def test_a_miss_is_put_down_to_what_took_the_most_of_it_once_the_waiter_was_due():
    history = History(0)
    history.hear(report(State.ASLEEP), 2, 0)
    for now, cause in [(0, Cause.NEIGHBOUR_WAKES), (1.5, None), (1.8, Cause.HAND_OVER), (2.6, Cause.WAKES)]:
        history.blame(cause, now)
    history.hear(report(State.AWAKE, serving=True), 2, 3)
    assert history.misses(3) == [Cause.HAND_OVER]


@pytest.mark.parametrize(
    ("holder", "terms", "advice"),
    [
        (report(State.LOADING), {}, "keeps starting workers"),
        (report(State.AWAKE, demand=Demand(1, prefill=9, longest=10)), {}, "--kv-offloading-size"),
        (report(State.AWAKE), {}, "sleepLevel"),
        (report(State.AWAKE, serving=True), {"priority": 50}, "Raise its priority"),
        (report(State.AWAKE, serving=True), {"always_awake": True}, "alwaysAwake"),
    ],
)
def test_the_condition_names_the_neighbours_part_in_a_miss(holder, terms, advice):
    world = World("a", "b")
    world.serve("b")
    arbiter, engine = world.operator, world.engines["b"]
    arbiter.states["b"].record = replace(arbiter.states["b"].record, terms=Terms(**terms))
    own = engine.report(world.now)
    arbiter.hear("b", structs.replace(own, state=holder.state, demand=holder.demand, serving=holder.serving))
    world.ask("a")
    world.now += 100
    assert advice in missing_max_wait(arbiter.usage("a"), "gpu", 1).message


def test_a_miss_after_a_pause_that_is_not_confirmed_is_put_down_to_the_hand_over():
    world = World("a", "b")
    world.serve("b")
    world.ask("a")
    world.now += 100
    assert world.operator.usage("a").cause == Cause.HAND_OVER


async def test_steps_are_limited_by_the_shortest_max_wait_among_the_neighbours():
    async with fleets.Fleet.running(World()) as fleet:
        fleet.set_gpu("gpu", 100)

        def limits():
            return {name: link._patience.step_seconds for name, link in fleet._links.items()}

        fleet.set_replica(RECORD)
        assert limits() == {"a": None}
        fleet.set_replica(replace(RECORD, name="b", terms=Terms(max_wait=600)))
        assert limits() == {"a": 60, "b": 0.2}
        fleet.drop_replica("a")
        assert limits() == {"b": None}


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


@pytest.mark.parametrize(("came", "since"), [(9.5, 9.5), (8.5, 9), (5, 10)])
def test_the_wait_of_a_prompt_that_a_pause_interrupts_began_when_it_came(came, since):
    replica, demand = ReplicaState(RECORD, lambda order: None, 0), Demand(1, prefill=5)
    replica.hear(report(State.AWAKE, serving=True, demand=demand), came)
    replica.plan(replica.turn_input(71), 10, 10)
    replica.hear(report(State.ASLEEP, demand=demand), 10)
    assert replica.turn_input(10).since == since


def test_lines_miss_no_max_wait_and_leave_a_replica_cold():
    state = ReplicaState(RECORD, print, 0)
    state.hear(report(State.ASLEEP, demand=Demand(9, lines=9)), 0)
    state.hear(report(State.ASLEEP, demand=Demand(9, lines=9, due=1)), 100)
    state.hear(report(State.ASLEEP, demand=Demand(9, lines=9, due=9)), 200)
    usage, seen = state.history.usage(200), state.turn_input(0)
    assert (usage.misses, usage.busy, seen.due_since, seen.asked_at) == (0, 0, 100, float("-inf"))
    state.hear(report(State.AWAKE, demand=Demand(10, lines=9)), 300)
    state.hear(report(State.AWAKE, demand=Demand(9, lines=9)), 310)
    assert state.turn_input(0).asked_at == 310
