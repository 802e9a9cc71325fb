"""Turns of replicas with several GPUs. All would fit together: only computing alone keeps them apart."""

from dataclasses import replace

from hotseat_engine.contract import Demand
from hotseat_operator.policy.turns.multi_gpu import GpuSnapshot, plan_together
from hotseat_operator.policy.turns.tuning import TUNING
from tests.operator.policy.turns.test_turns import idle, serving, waiting

SPANS = {"w": ("0", "1"), "v": ("1", "2")}
HOMES = SPANS | {"a": ("0",), "b": ("1",), "c": ("1",)}


def plans(models, now, gpus="012"):
    snapshots = {gpu: GpuSnapshot(200, [each for each in models if gpu in HOMES[each.name]]) for gpu in gpus}
    return plan_together(snapshots, SPANS, now)


def turns(models, now, gpus="012"):
    """Who has each GPU's turn."""
    planned = plans(models, now, gpus).values()
    return ["".join(sorted(name for name, grant in each.grants.items() if grant >= 41)) for each in planned]


def test_it_takes_idle_gpus_at_once_and_their_models_keep_their_weights():
    planned = plans([idle("a", 20, 60), idle("b", 20, 60), waiting("w", 20)], 0)
    assert (planned["0"].grants, planned["1"].grants) == ({"a": 30, "w": 111}, {"b": 30, "w": 111})


def test_it_holds_no_gpu_while_it_waits_for_another_and_pauses_only_when_due():
    models = [serving("b", 20, 60), waiting("w", 20, since=10), waiting("a", 20, since=11)]
    assert turns(models, 11) == ["a", "b", ""]
    assert 14 < (due := plans(models, 11)["0"].again_at) < 15
    assert turns([*models[:2], serving("a", 20, 60)], due) == ["w", "w", ""]


def test_once_it_is_due_nobody_behind_it_starts_a_turn():
    waking = replace(serving("b", 20, 60), serving_since=None)
    assert turns([waking, waiting("w", 20, since=10), waiting("a", 20, since=11)], 16) == ["", "b", ""]
    assert turns([waking, waiting("w", 20, since=10), waiting("a", 20, since=9)], 16) == ["a", "b", ""]


def test_its_other_gpus_serve_on_through_a_load_on_one_until_it_starves():
    loading = replace(serving("b", 20, 60), serving_since=None, demand=Demand(load=True))
    models = [loading, multi_gpu := waiting("w", 20, since=10), waiting("a", 20, since=11)]
    assert turns(models, 100) == ["a", "b", ""]
    assert turns(models, multi_gpu.starving_at) == ["", "b", ""]


def test_a_waiter_on_one_of_its_gpus_pauses_it_on_all_and_then_others_share_again():
    models = [serving("w", 20, 60), waiting("b", 20, since=10), waiting("c", 20, since=13)]
    assert turns(models, 14) == ["w", "w", ""]
    assert turns(models, 15) == ["", "bc", ""]


def test_overlapping_ones_go_in_the_order_of_their_deadlines():
    assert turns([waiting("w", 20, since=2), waiting("v", 20, since=1)], 2) == ["", "v", "v"]


def test_one_that_lacks_a_gpu_starts_no_turn_and_holds_nobody_up():
    assert turns([waiting("w", 20), waiting("a", 20, since=50)], 50, gpus="0") == ["a"]
    pinned = serving("b", 20, 60, always_awake=True)
    assert turns([waiting("w", 20), pinned, waiting("a", 20, since=50)], 50) == ["a", "b", ""]


def test_half_a_turn_is_taken_back_and_sleeping_ranks_hold_alike():
    halves = {"0": GpuSnapshot(200, [idle("w", 20, 60)]), "1": GpuSnapshot(200, [idle("w", 20, 15)])}
    assert [each.grants for each in plan_together(halves, SPANS, 0).values()] == [{"w": 15}] * 2


def test_priority_batch_work_and_gaps_count_as_on_one_gpu():
    assert turns([serving("w", 20, 60, priority=4), waiting("a", 20, since=10)], 29)[0] == "w"
    assert turns([serving("w", 20, 60, priority=4), waiting("a", 20, since=10)], 30)[0] == "a"
    assert turns([serving("w", 20, 60, max_wait=1800), waiting("a", 20, since=10)], 10)[0] == "a"
    finished = replace(idle("w", 20, 60, since=20), serving_since=0.0)
    assert turns([finished, waiting("a", 20, since=19)], 20)[0] == "w"
    assert turns([finished, waiting("a", 20, since=19)], 20 + TUNING.linger_seconds)[0] == "a"
