"""Waking ahead. Sizes are as in `test_turns`, and a part of a copy is 50 bytes."""

import math
from dataclasses import replace

import pytest
from hypothesis import given

from hotseat_operator.policy.turns.multi_gpu import GpuSnapshot, plan_together
from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.tuning import TUNING
from tests.operator.policy.turns.test_turns import idle, serving, tables, waiting


def sleeper(name, grant=10, **fields):
    return replace(idle(name, 40, grant), **{"copy_rate": 100} | fields)


def test_free_memory_refills_the_likeliest_sleeper_before_it_becomes_kv():
    models = [serving("a", 20, 41), sleeper("rare", warmth=0), sleeper("popular", warmth=1)]
    assert plan(110, models, 10).grants == {"a": 50, "rare": 10, "popular": 50}


def test_a_holder_keeps_room_for_twice_its_requests():
    assert plan(100, [serving("a", 20, 90, tokens=20), sleeper("b")], 10).grants == {"a": 71, "b": 29}


def test_a_model_keeps_its_cache_beside_a_sleeper_that_is_unused_cold_or_stopped():
    for other in (sleeper("b", warmth=-math.inf), sleeper("b", since=-TUNING.cold_seconds), sleeper("b", 0)):
        assert plan(100, [idle("a", 20, 90), other], 10).grants == {"a": 90, "b": other.grant}


def test_weights_that_were_just_taken_are_not_refilled_at_once():
    models = [serving("a", 20, 90), sleeper("b", resized_at=10)]
    early = plan(100, models, 11)
    assert (early.grants["b"], early.again_at) == (10, 10 + TUNING.quiet_seconds)
    assert plan(100, models, early.again_at).grants["b"] == 50


def test_a_few_bytes_are_not_worth_a_write():
    assert plan(53, [serving("a", 20, 43), sleeper("b")], 10).grants == {"a": 43, "b": 10}


def test_a_slow_copy_goes_in_parts_that_keep_no_request_waiting():
    planned = plan(100, [idle("a", 20, 90, max_wait=1), sleeper("b")], 10)
    assert planned.grants["b"] == 10 + TUNING.step_share * 100
    assert planned.again_at < math.inf


def test_no_sleeper_is_refilled_during_a_wake():
    assert plan(100, [waiting("a", 20), sleeper("b")], 10).grants["b"] == 10


@pytest.mark.parametrize(("max_wait", "grants"), [(5, (40, 10)), (1800, (10, 40))])
def test_the_next_waiter_gets_idle_weights_before_it_is_due_unless_it_is_batch_work(max_wait, grants):
    waiter = replace(waiting("b", 50, since=10, max_wait=max_wait), copy_rate=100)
    planned = plan(121, [serving("a", 50, 71), waiter, idle("c", 50, 40)], 10).grants
    assert (planned["a"], planned["b"], planned["c"]) == (71, *grants)


def test_one_rank_of_several_is_not_refilled():
    snapshots = {gpu: GpuSnapshot(100, [sleeper("w")]) for gpu in "01"}
    assert plan_together(snapshots, {"w": ("0", "1")}, 10)["0"].grants == {"w": 10}


@given(tables())
def test_prefetching_changes_no_turn_starts_no_worker_and_takes_no_needed_kv(table):
    capacity, models = table
    models = [replace(each, copy_rate=100) for each in models]
    plain, ahead = plan(capacity, models, 20, prefetches=False), plan(capacity, models, 20)
    assert sum(ahead.grants.values()) <= capacity
    assert ahead.reasons == plain.reasons
    assert ahead.again_at > 20
    for each in models:
        without, grant = plain.grants[each.name], ahead.grants[each.name]
        assert bool(grant) == bool(without)
        assert each.footprint.used(grant) == grant
        if each.busy and without >= each.floor:
            assert grant >= min(without, each.wanted)
        elif without < each.floor:
            assert grant < each.floor
