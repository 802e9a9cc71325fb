"""Whose turn it is. A model of weights W has 10 of overhead, dozes in W + 10, and serves in W + 21."""

import math
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.contract import Demand
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.turn_input import TurnInput
from tests.operator.sizes import footprint


def idle(name, weights, grant, since=0.0, **terms):
    return TurnInput(name, footprint(weights), Terms(**terms), grant, Demand(), grant > 0, since, None, 0.1)


def waiting(name, weights, grant=10, since=0.0, tokens=0, **terms):
    return replace(idle(name, weights, grant, since, **terms), demand=Demand(1, tokens))


def serving(name, weights, grant, **fields):
    return replace(waiting(name, weights, grant, **fields), serving_since=0.0)


def test_free_memory_is_used_at_once():
    assert plan(100, [waiting("a", 50)], 0).grants == {"a": 100}


def test_a_model_gets_no_more_than_it_can_use_or_may_have():
    assert plan(1000, [waiting("a", 50)], 0).grants == {"a": footprint(50).maximum}
    assert plan(1000, [waiting("a", 50, max_memory=80)], 0).grants == {"a": 80}


def test_models_that_fit_together_only_trade_kv():
    assert plan(100, [idle("a", 20, 90), waiting("b", 20)], 0).grants == {"a": 59, "b": 41}


def test_a_swap_takes_only_the_missing_bytes():
    assert plan(100, [idle("a", 50, 90), waiting("b", 50)], 0).grants == {"a": 29, "b": 71}


def test_min_memory_is_what_a_turn_gets():
    assert plan(100, [idle("a", 50, 90), waiting("b", 50, min_memory=85)], 0).grants == {"a": 15, "b": 85}


def test_the_longest_idle_gives_its_weights_first():
    models = [idle("recent", 30, 40, since=9), idle("old", 30, 40, since=1), waiting("c", 19)]
    assert plan(100, models, 10).grants == {"recent": 40, "old": 20, "c": 40}


def test_idle_models_give_way_before_busy_ones():
    grants = plan(150, [serving("busy", 50, 71), idle("idle", 50, 69), waiting("c", 48)], 100).grants
    assert grants == {"busy": 71, "idle": 10, "c": 69}


def test_a_busy_model_is_paused_only_to_keep_anothers_max_wait():
    models = [serving("a", 50, 90), waiting("b", 50, since=10, max_wait=5)]
    early = plan(100, models, 11)
    assert early.grants == {"a": 90, "b": 10}
    assert 14 < early.again_at < 15
    assert plan(100, models, early.again_at).grants == {"a": 29, "b": 71}


def test_a_turn_is_not_cut_before_it_has_served_and_paid_for_its_wake():
    late = waiting("b", 50, since=0, max_wait=1)
    waking = replace(serving("a", 50, 90), serving_since=None)
    assert plan(100, [waking, late], 100).grants["a"] == 90
    woken = replace(waking, serving_since=100, wake_seconds=3)
    assert plan(100, [woken, late], 101).again_at == 106
    assert plan(100, [woken, late], 106).grants["b"] == 71


def test_higher_priority_goes_first_but_waiting_ages():
    def first(waited):
        grants = plan(
            100, [waiting("low", 50, since=100 - waited), waiting("high", 50, since=100, priority=2)], 100
        )
        return max(grants.grants, key=grants.grants.get)

    assert first(waited=2 * TUNING.priority_seconds - 1) == "high"
    assert first(waited=2 * TUNING.priority_seconds + 1) == "low"


def test_a_paused_model_does_not_take_its_turn_straight_back():
    high, low = serving("high", 50, 90, priority=4, max_wait=1), waiting("low", 50, since=0)
    at = plan(100, [high, low], 6).again_at
    assert plan(100, [high, low], at).grants["low"] == 71
    assert low.effective_deadline <= replace(high, since=at).effective_deadline


def test_small_models_do_not_keep_a_due_large_one_out():
    waking = replace(serving("a", 20, 41), serving_since=None)
    grants = plan(100, [waking, waiting("large", 55, since=0), waiting("small", 15, since=50)], 50).grants
    assert grants["small"] < footprint(15).minimum


def test_a_small_model_that_delays_nobody_starts_beside_a_due_large_one():
    loading = replace(serving("a", 100, 121), serving_since=None)
    grants = plan(200, [loading, waiting("large", 100, since=0), waiting("small", 5, since=50)], 50).grants
    assert grants["small"] >= footprint(5).minimum


def test_no_priority_keeps_another_out_until_its_timeout():
    models = [serving("high", 50, 90, priority=1000), waiting("low", 50, since=0, timeout=600)]
    assert plan(100, models, 6).again_at == 300
    assert plan(100, models, 300).grants["low"] == 71


def test_an_always_awake_model_never_gives_way():
    pinned = idle("a", 50, 90, always_awake=True)
    assert plan(100, [pinned, waiting("b", 50)], 1000).grants["a"] >= 71
    assert plan(100, [pinned, waiting("b", 5)], 0).grants == {"a": 74, "b": 26}


def test_a_load_that_nobody_waits_for_is_patient():
    loader = replace(idle("b", 50, 0), demand=Demand(load=True))
    assert plan(100, [serving("a", 50, 90), loader], 6).grants["b"] == 0
    assert plan(100, [serving("a", 50, 90), loader], TUNING.load_wait_seconds).grants["b"] == 71


def test_a_worker_is_stopped_only_when_sleep_is_not_enough():
    assert plan(100, [idle("a", 50, 90), waiting("b", 69)], 0).grants == {"a": 10, "b": 90}
    assert plan(100, [idle("a", 50, 90), waiting("b", 70)], 0).grants["a"] == 0


def test_stop_after_stops_an_idle_worker():
    model = idle("a", 50, 90, since=10, stop_after=60)
    assert plan(100, [model], 20).again_at == 70
    assert plan(100, [model], 70).grants == {"a": 0}


def test_a_growing_batch_takes_kv_from_sleepers():
    assert plan(100, [idle("a", 50, 29), serving("b", 50, 71, tokens=25)], 0).grants == {"a": 14, "b": 86}


@st.composite
def tables(draw):
    capacity = room = draw(st.integers(50, 300))
    models = []
    for name in "abcde"[: draw(st.integers(1, 5))]:
        grant = draw(st.integers(0, room))
        room -= grant
        terms = {"priority": draw(st.integers(-2, 2)), "always_awake": draw(st.integers(0, 9)) == 0}
        model = draw(st.sampled_from([idle, waiting, serving]))(
            name, draw(st.integers(1, 100)), grant, **terms
        )
        demand = Demand(model.demand.requests, draw(st.integers(0, 100)) * model.demand.requests)
        sizes = footprint(model.footprint.weights, activations=draw(st.integers(0, 9)))
        models.append(replace(model, since=draw(st.integers(0, 20)), demand=demand, footprint=sizes))
    return capacity, models


@given(tables())
def test_a_plan_fits_grants_nothing_unusable_and_looks_ahead(table):
    capacity, models = table
    planned = plan(capacity, models, 20)
    assert sum(planned.grants.values()) <= capacity
    assert all(each.footprint.used(planned.grants[each.name]) == planned.grants[each.name] for each in models)
    assert 20 < planned.again_at <= math.inf
