"""Turns of models that have only the lines of batches. Any two of weight 50 have to take turns in 100."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from hotseat_engine.contract import Demand
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from tests.operator.policy.turns.test_multi_gpu import turns
from tests.operator.policy.turns.test_turns import idle, serving, tables, waiting


def lines(model, due=0, **fields):
    demand = structs.replace(model.demand, lines=model.demand.requests, due=due)
    return replace(model, demand=demand, **fields)


def holder(models, now):
    (name,) = (name for name, grant in plan(100, models, now).grants.items() if grant >= 71)
    return name


def test_deferred_lines_never_pause_anybody_whatever_their_models_terms():
    batch = lines(waiting("batch", 50, max_wait=1, priority=100))
    for busy in (serving("busy", 50, 90), lines(serving("busy", 50, 90))):
        planned = plan(100, [busy, batch], 1e6)
        assert (planned.grants["busy"], planned.again_at) == (90, math.inf)
        assert planned.reasons == {"batch": Reason.IDLE_TIME_ONLY}


def test_deferred_lines_fill_idle_time_after_a_short_gap_in_the_chat():
    models = [replace(idle("chat", 50, 90, since=10), asked_at=10), lines(waiting("batch", 50))]
    assert holder(models, 10.5) == "chat"
    assert plan(100, models, 10.5).again_at == 10 + TUNING.batch_linger_seconds
    assert holder(models, 10 + TUNING.batch_linger_seconds) == "batch"


@pytest.mark.parametrize("served", [0.0, None])
def test_deferred_lines_give_way_at_once_however_costly_their_wake(served):
    batch = lines(serving("batch", 50, 90, priority=100), wake_seconds=60, serving_since=served)
    assert holder([batch, waiting("chat", 50, since=1)], 1) == "chat"


def test_deferred_lines_leave_a_model_in_use_awake_if_it_could_not_come_back_in_time():
    chat = replace(idle("chat", 50, 90, since=10, max_wait=1), asked_at=10, copy_rate=50)
    models = [chat, lines(waiting("batch", 50))]
    assert plan(100, models, 100).reasons == {"batch": Reason.NEIGHBOUR_WOULD_MISS}
    assert holder(models, 10 + TUNING.cold_seconds) == "batch"
    assert plan(200, models, 100).reasons == {"batch": Reason.FITS}


def test_deferred_lines_run_beside_a_busy_model_only_in_memory_that_its_requests_cannot_use():
    batch = lines(serving("batch", 20, 41))
    assert plan(100, [serving("chat", 20, 59, tokens=16), batch], 0).grants["batch"] >= 41
    crowded = [serving("chat", 20, 59, tokens=64), batch]
    assert plan(100, crowded, 0).reasons == {"batch": Reason.PAUSED_FOR_KV}
    assert plan(100, [crowded[0], lines(waiting("batch", 20))], 0).reasons == {"batch": Reason.IDLE_TIME_ONLY}


def test_due_lines_wait_for_the_chats_max_wait_and_ever_less_while_they_stay_due():
    def wait(due_for):
        batch = lines(waiting("batch", 50, since=1000, max_wait=600), due=1, due_since=1000 - due_for)
        models = [serving("chat", 50, 90, max_wait=4), batch]
        at = plan(100, models, 1000).again_at
        assert holder(models, at) == "batch"
        return at - 1000

    assert [wait(0), wait(TUNING.behind_seconds), wait(900)] == [4, 2, 1]


def test_due_lines_do_not_take_a_gap_between_two_requests_for_idle_time():
    def after_a_request(now):
        chat = replace(idle("chat", 50, 90, since=now, max_wait=4), asked_at=now)
        return holder([chat, lines(waiting("batch", 50), due=1)], now + 0.1)

    assert [after_a_request(2), after_a_request(4)] == ["chat", "batch"]


def test_due_lines_yield_in_time_for_a_request_though_their_wake_is_not_paid_for():
    batch = lines(serving("batch", 50, 90, priority=100), due=1, wake_seconds=60)
    models = [batch, waiting("chat", 50, since=1, max_wait=5)]
    assert 4 < (due := plan(100, models, 1).again_at) < 6 - TUNING.lines_margin * 5
    assert holder(models, due) == "chat"


def test_due_lines_take_no_turn_that_a_waiting_request_is_about_to_need():
    batch = lines(waiting("batch", 50, since=0), due=1, wake_seconds=2)
    models = [serving("a", 50, 71), waiting("b", 50, since=100), batch]
    assert holder(models, 101) == "batch"
    assert holder(models, 104) == "a"


def test_two_batches_swap_only_for_one_that_is_due_and_then_seldom():
    due = lines(waiting("due", 50, max_wait=1), due=1)
    assert holder([lines(serving("other", 50, 90)), due], 0) == "due"
    both = [lines(serving("other", 50, 90), due=1), due]
    assert plan(100, both, 2).again_at == TUNING.lines_turn_seconds
    assert holder([*both, waiting("chat", 50, grant=0, max_wait=1)], 2) == "chat"


def test_lines_on_several_gpus_go_by_the_same_rules():
    assert turns([serving("b", 20, 60), lines(waiting("w", 20)), waiting("a", 20, since=900)], 900) == [
        "a",
        "b",
        "",
    ]
    assert turns([idle("b", 20, 60), lines(waiting("w", 20))], 1) == ["w", "w", ""]
    assert turns([lines(serving("w", 20, 60)), waiting("b", 20, since=1)], 1) == ["", "b", ""]
    assert turns([serving("w", 20, 60), lines(waiting("b", 20))], 900) == ["w", "w", ""]
    assert turns([serving("b", 20, 60), lines(waiting("w", 20), due=1)], 5) == ["w", "w", ""]


@settings(max_examples=40)
@given(tables(), st.lists(st.sampled_from([None, 0, 1]), min_size=5, max_size=5))
def test_a_plan_with_lines_fits_and_pauses_no_request_for_deferred_ones(table, kinds):
    capacity, models = table
    models = [
        model if due is None else lines(model, due * model.demand.requests)
        for model, due in zip(models, kinds, strict=False)
    ]
    planned = plan(capacity, models, 20)
    assert sum(planned.grants.values()) <= capacity
    assert all(each.footprint.used(planned.grants[each.name]) == planned.grants[each.name] for each in models)
    assert planned.again_at > 20
    deferred = [each.demand.lines and not each.demand.due and not each.terms.always_awake for each in models]
    without = [
        replace(each, demand=Demand()) if it else each for each, it in zip(models, deferred, strict=True)
    ]
    for model in without:
        if (
            model.demand.interactive
            and plan(capacity, without, 20).grants[model.name] >= model.floor <= model.kept
        ):
            assert planned.grants[model.name] >= model.floor
