"""Measured costs, batch work, queues and crowded GPUs. Sizes are as in `test_turns`."""

from dataclasses import replace

import pytest
from hypothesis import given

from hotseat_engine.contract import Demand
from hotseat_operator.policy.terms import Terms
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from hotseat_operator.policy.turns.yielding import step_limit
from tests.operator.policy.turns.test_turns import idle, serving, tables, waiting
from tests.operator.sizes import footprint


def awake(capacity, models, now):
    grants = plan(capacity, models, now).grants
    return {each.name for each in models if grants[each.name] >= each.floor}


def loaded(replica, requests, tokens=0):
    return replace(replica, demand=Demand(requests, tokens))


@pytest.mark.parametrize(("rate", "grant", "copy"), [(50, 10, 1.0), (25, 10, 2.0), (25, 35, 1.0)])
def test_a_pause_begins_as_early_as_the_missing_bytes_take_to_copy(rate, grant, copy):
    models = [serving("a", 50, 71), replace(waiting("b", 50, grant, since=10), copy_rate=rate)]
    assert plan(71 + grant, models, 11).again_at == pytest.approx(
        15 - copy - TUNING.handover_seconds - 5 * TUNING.margin
    )


def test_waiters_with_one_deadline_leave_time_for_each_others_copies():
    def first_pause(names):
        queue = [replace(waiting(name, 50, since=10), copy_rate=100) for name in names]
        return plan(71 + 10 * len(queue), [serving("a", 50, 71), *queue], 10).again_at

    assert first_pause("bcd") <= first_pause("b") - 2 * 0.5


def test_batch_work_gives_way_at_once_and_waits_for_idle_time():
    assert awake(100, [serving("batch", 50, 90, max_wait=1800), waiting("chat", 50, since=9)], 9) == {"chat"}
    batch = waiting("batch", 50, since=0, max_wait=1800, timeout=3600)
    assert awake(100, [serving("chat", 50, 90), batch], 1700) == {"chat"}
    assert awake(100, [serving("chat", 50, 90), batch], 1800) == {"batch"}
    finished = replace(idle("chat", 50, 90, since=20), serving_since=0.0)
    assert plan(100, [finished, batch], 20).again_at == 20 + TUNING.batch_linger_seconds
    assert awake(100, [finished, batch], 20 + TUNING.batch_linger_seconds) == {"batch"}


def test_a_gap_between_requests_is_no_swap_but_a_change_of_model_is_not_held_up():
    finished = replace(idle("a", 50, 90, since=20), serving_since=0.0)
    assert awake(100, [finished, waiting("b", 50, since=19)], 20) == {"a"}
    assert awake(100, [finished, waiting("b", 50, since=19)], 20 + TUNING.linger_seconds) == {"b"}
    assert awake(100, [finished, waiting("b", 50, since=19.99)], 20) == {"b"}


def test_the_longest_turn_is_paused_unless_that_would_lose_more_kv():
    first, second = serving("first", 50, 71), replace(serving("second", 50, 71), serving_since=5.0)
    waiter = waiting("c", 50, since=10)
    assert awake(152, [second, first, waiter], 15) == {"second", "c"}
    outgrown = replace(first, demand=Demand(1, recompute=4096))
    assert awake(152, [second, outgrown, waiter], 15) == {"first", "c"}


def test_nobody_is_paused_during_anothers_copy_unless_that_is_brief_or_stuck():
    copying = replace(waiting("b", 50, 71), asleep=True, copy_rate=100)
    models = [serving("a", 50, 71), copying, waiting("c", 50, since=10)]
    assert plan(152, models, 15).reasons == {"c": Reason.HOLDER_WAKING}
    assert awake(152, models, 20) == {"b", "c"}
    assert "c" in awake(152, [models[0], replace(copying, copy_rate=1000), models[2]], 15)


@pytest.mark.parametrize(("holders", "waiters", "turn"), [("a", "c", 4), ("a", "cd", 1), ("ab", "cd", 1)])
def test_a_turn_pays_less_for_its_wake_while_several_models_wait(holders, waiters, turn):
    woken = [replace(serving(name, 50, 71), serving_since=20.0, wake_seconds=2) for name in holders]
    models = woken + [waiting(name, 50, since=10) for name in waiters]
    capacity = sum(each.grant for each in models)
    assert "c" in awake(capacity, models, 20 + turn)
    assert "c" not in awake(capacity, models, 19.9 + turn)


def test_a_late_waiter_is_put_off_only_for_a_model_with_more_at_stake_and_not_for_ever():
    def first(requests, now, **terms):
        on_time = loaded(replace(waiting("other", 50, since=now - 4.5), copy_rate=100), requests)
        return awake(100, [replace(waiting("late", 50, since=0, **terms), copy_rate=100), on_time], now)

    assert first(1, now=10) == {"late"}
    assert first(20, now=10) == {"other"}
    assert first(20, now=10, priority=1) == {"late"}
    assert first(20, now=6 + 5 * TUNING.max_deferral) == {"late"}


def test_a_crowded_gpu_stops_its_coldest_workers_and_pauses_nobody():
    def stopped(idle_for):
        now = 2 * TUNING.cold_seconds
        sleepers = [replace(idle(f"s{n}", 50, 10, since=now - idle_for), warmth=-n) for n in range(8)]
        queue = [waiting(name, 50, since=now - 4.9) for name in "bc"]
        grants = plan(215, [serving("a", 50, 71), *sleepers, *queue], now).grants
        return {name for name, grant in grants.items() if not grant}, grants["a"] >= 71

    assert stopped(TUNING.cold_seconds)[0] == {"s6", "s7"}
    assert stopped(60) == (set(), False)


def test_no_worker_is_stopped_for_a_third_turn():
    now, sleepers = 2 * TUNING.cold_seconds, [idle(f"s{n}", 50, 10) for n in range(8)]
    busy = [serving(name, 50, 71) for name in "ab"] + [waiting(name, 50, since=now - 4.9) for name in "cd"]
    assert 0 not in plan(296, sleepers + busy, now).grants.values()


@pytest.mark.parametrize(("sleepers", "max_wait", "stops"), [(8, 5, True), (1, 5, False), (8, 1800, False)])
def test_cold_workers_are_stopped_for_kv_only_in_a_crowd_and_not_for_batch_work(sleepers, max_wait, stops):
    cold = [idle(f"s{n}", 50, 10) for n in range(sleepers)]
    hungry = serving("a", 80, 101, tokens=50, max_wait=max_wait)
    assert (0 in plan(101 + 10 * sleepers, [hungry, *cold], TUNING.cold_seconds).grants.values()) == stops


def test_busy_models_that_fit_together_share_kv_evenly_and_never_swap():
    models = [serving("a", 20, 79, tokens=80), waiting("b", 20, 41, tokens=80)]
    assert plan(120, models, 1000).grants == {"a": 60, "b": 60}


def test_the_less_used_of_two_idle_models_gives_its_weights_first():
    models = [replace(idle("popular", 30, 40, since=1), warmth=1), idle("rare", 30, 40, since=9)]
    assert plan(100, [*models, waiting("c", 19)], 10).grants["popular"] == footprint(30).dozing


@given(tables())
def test_nobody_is_paused_or_kept_waiting_while_all_busy_models_fit(table):
    capacity, models = table
    if sum(each.floor if each.busy else each.footprint.overhead for each in models) <= capacity:
        assert awake(capacity, models, 20) >= {each.name for each in models if each.busy}
    assert awake(capacity, models, 20) >= {
        each.name for each in models if each.terms.always_awake and each.grant >= each.floor
    }


def test_a_start_that_will_be_late_anyway_is_put_off_in_a_crowd_only():
    stopped, busy = waiting("c", 50, grant=0, since=10), [loaded(serving(name, 50, 71), 3) for name in "ab"]
    assert "c" in awake(81, [busy[0], stopped], 15)
    assert "c" not in awake(152, [*busy, stopped], 15)
    assert "c" in awake(152, [*busy, stopped], 15 + (3**2 - 1) * 5)


def test_steps_are_short_beside_an_impatient_neighbour_but_not_without_limit():
    limits = [step_limit([Terms(max_wait=60), Terms(max_wait=wait)]) for wait in (5, 0.1)]
    assert limits == [0.5, TUNING.least_step_seconds]
