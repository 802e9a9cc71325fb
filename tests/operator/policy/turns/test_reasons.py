"""The reasons that a plan gives. Sizes are as in `test_turns`."""

from dataclasses import replace

import pytest
from hypothesis import given

from hotseat_operator.policy.turns.plan import plan
from hotseat_operator.policy.turns.reasons import Reason
from hotseat_operator.policy.turns.tuning import TUNING
from tests.operator.policy.turns.test_multi_gpu import plans
from tests.operator.policy.turns.test_turns import idle, serving, tables, waiting


@pytest.mark.parametrize(
    ("holder", "now", "reason"),
    [
        (serving("a", 20, 41), 11, Reason.NOT_DUE),
        (replace(serving("a", 20, 41), serving_since=None), 15, Reason.HOLDER_WAKING),
        (replace(serving("a", 20, 41), serving_since=14, wake_seconds=3), 15, Reason.HOLDER_PAYING_BACK),
        (serving("a", 20, 41, priority=4), 15, Reason.HOLDER_OUTRANKS),
        (replace(idle("a", 20, 41, since=12), serving_since=0.0), 12, Reason.HOLDER_LINGERS),
    ],
)
def test_a_waiter_waits_as_long_and_for_the_same_reason_on_one_gpu_as_on_several(holder, now, reason):
    alone = plan(60, [holder, waiting("w", 20, since=10, timeout=1e6)], now)
    together = plans([holder, waiting("w", 20, since=10, timeout=1e6)], now)["0"]
    assert alone.reasons == together.reasons == {"w": reason}
    assert reason == Reason.HOLDER_WAKING or alone.again_at == pytest.approx(together.again_at)


def test_a_pause_is_explained_for_both_replicas():
    reasons = plan(100, [serving("a", 50, 90), waiting("b", 50)], 10).reasons
    assert reasons == {"a": Reason.PAUSED_FOR_WAITER, "b": Reason.AFTER_PAUSE}


def test_a_pause_of_a_multi_gpu_replica_is_explained_on_each_of_its_gpus():
    planned = plans([serving("w", 20, 60), waiting("b", 20)], 10)
    assert planned["0"].reasons == {"w": Reason.PAUSED_FOR_WAITER}
    assert planned["1"].reasons == {"w": Reason.PAUSED_FOR_WAITER, "b": Reason.AFTER_PAUSE}


def test_an_idle_replica_that_only_gives_up_weights_has_no_reason():
    assert plan(100, [idle("a", 50, 90), waiting("b", 50)], 0).reasons == {"b": Reason.FITS}


def test_a_stop_names_its_cause():
    assert plan(100, [idle("a", 50, 90, stop_after=60)], 60).reasons == {"a": Reason.STOPPED_WHEN_IDLE}
    for_waiter = plan(100, [idle("a", 50, 90), waiting("b", 70)], 0).reasons
    assert for_waiter == {"a": Reason.STOPPED_FOR_WAITER, "b": Reason.AFTER_STOP}
    crowd = [serving("a", 80, 101, tokens=50), *(idle(f"s{n}", 50, 10) for n in range(8))]
    assert set(plan(181, crowd, TUNING.cold_seconds).reasons.values()) == {Reason.STOPPED_FOR_KV}


def test_a_waiter_that_can_never_fit_has_no_room():
    models = [idle("a", 50, 90, always_awake=True), waiting("b", 50)]
    assert plan(100, models, 0).reasons == {"b": Reason.NO_ROOM}


@given(tables())
def test_every_busy_replica_that_does_not_simply_keep_its_turn_has_a_reason(table):
    capacity, models = table
    planned = plan(capacity, models, 20)
    for model in models:
        keeps_turn = min(model.kept, planned.grants[model.name]) >= model.floor
        assert not model.busy or keeps_turn != (model.name in planned.reasons)
