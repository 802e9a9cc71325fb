"""A floor that grows. These models have 20 of weights, serve in 41, and need 31 + N for a request of N."""

from dataclasses import replace

import msgspec
import pytest

from hotseat_engine.contract import PROTOCOL, Demand, Report, State
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.arbiter.replica_state import ReplicaState
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.reasons import Reason
from tests.operator.policy.turns.test_turns import idle, serving, waiting
from tests.operator.sizes import footprint

ELASTIC = msgspec.structs.replace(footprint(20, max_model_len=60), serving_tokens=10)


def asking(replica, longest):
    return replace(replica, footprint=ELASTIC, demand=Demand(1, longest, longest=longest))


def test_short_requests_share_a_gpu_that_could_not_hold_two_longest_ones():
    grants = plan(100, [asking(serving("a", 20, 41), 5), asking(waiting("b", 20), 5)], 0).grants
    assert min(grants.values()) >= 41


def test_a_long_request_takes_idle_weights_at_once():
    assert plan(101, [asking(serving("a", 20, 41), 60), idle("b", 20, 60)], 0).grants == {"a": 91, "b": 10}


def test_a_long_request_pauses_a_neighbour_when_it_is_due_and_keeps_its_memory_until_then():
    models = [asking(waiting("long", 20, 50, since=10), 60), asking(serving("b", 20, 51), 5)]
    early = plan(101, models, 10)
    assert (early.grants, early.reasons) == ({"long": 50, "b": 51}, {"long": Reason.NOT_DUE})
    assert early.again_at < 15
    assert plan(101, models, early.again_at).grants == {"long": 91, "b": 10}


def test_a_waiter_behind_it_does_not_take_the_memory_in_which_its_other_requests_run():
    chat = asking(waiting("chat", 20, 50, since=10), 60)
    batch = waiting("batch", 20, max_wait=1800, timeout=3600)
    assert plan(111, [chat, batch, serving("b", 30, 51)], 10).grants == {"chat": 50, "batch": 10, "b": 51}


def test_a_turn_that_grows_keeps_the_cost_of_its_wake():
    state = ReplicaState(ReplicaRecord("a", "a", ("gpu",), Terms(), None), lambda order: None, now=0)
    report = Report(PROTOCOL, "i", State.ASLEEP, demand=Demand(1), footprint=ELASTIC, copy_rate=10)
    for now, grant, target in ((0, 10, 41), (9, 41, 91)):
        demand = Demand(1, longest=target - 31)
        state.hear(msgspec.structs.replace(report, demand=demand, state=ELASTIC.state(grant)), now)
        state.plan(state.turn_input(grant), target, now)
        state.hear(msgspec.structs.replace(report, demand=demand, state=State.AWAKE, serving=True), now + 2)
        assert state.turn_input(target).wake_seconds == 2


def test_two_requests_that_outgrow_their_turns_at_once_do_not_wait_for_each_other():
    models = [asking(waiting("a", 20, 50, since=10), 60), asking(waiting("b", 20, 51, since=11), 60)]
    assert plan(101, models, 11).grants == {"a": 91, "b": 10}


@pytest.mark.parametrize("others", [[60], [5, 5], [5, 60, 5]])
def test_a_long_request_is_never_kept_waiting_by_models_that_are_never_idle(others):
    models = [asking(waiting(str(index), 20), longest) for index, longest in enumerate([60, *others])]
    capacity, turns = 91 + 10 * len(others), 0
    for now in (tick / 10 for tick in range(600)):
        grants = plan(capacity, models, now).grants
        for index, before in enumerate(models):
            had_turn, has_turn = before.grant >= before.floor, grants[before.name] >= before.floor
            turns += index == 0 and has_turn and not had_turn
            assert has_turn or now - before.since <= before.terms.max_wait
            began = (before.serving_since if had_turn else now) if has_turn else None
            since = now if had_turn or has_turn else before.since
            models[index] = replace(before, grant=grants[before.name], serving_since=began, since=since)
    assert turns > 5
