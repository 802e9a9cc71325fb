"""The arbiter through swaps, failed writes, silent replicas and new leaders, and its stored ledger."""

from dataclasses import replace

import msgspec
import pytest

from hotseat_engine.contract import Crash
from hotseat_operator.arbiter import ledger as ledgers
from hotseat_operator.arbiter.arbiter import SILENCE_SECONDS
from tests.operator.arbiter.world import CAPACITY

FORMAT_1 = (
    '{"format":1,"origin":"u@7","term":2,"epoch":9,"capacity":100,'
    '"replicas":{"ns/a":{"uid":"p","booking":80,"grant":10,"epoch":9,"incarnation":"i"}}}'
)


def test_a_swap_is_two_writes_and_one_turn(world):
    writes, turns = world.writes, world.lease.transitions
    world.serve("b")
    assert world.writes == writes + 2
    assert (world.lease.holder, world.lease.transitions) == ("b", turns + 1)


def test_an_idle_gpu_sees_no_writes(world):
    writes = world.writes
    world.settle(rounds=50)
    assert world.writes == writes


def test_wake_waits_until_the_sleeper_confirms(world):
    world.ask("b")
    world.deliver("a")
    assert not world.engines["a"].awake
    assert world.keeps_out("b")
    world.settle()
    assert world.engines["b"].awake


@pytest.mark.parametrize("fault", ["refused", "unanswered"])
def test_nothing_is_sent_after_an_uncertain_write(world, fault):
    world.write_faults.append(fault)
    world.ask("b")
    assert world.orders == []
    world.settle()
    assert world.engines["b"].awake


def test_a_time_out_frees_nothing_and_names_the_pod_to_kill(world):
    world.operator.hear("a", None)
    world.ask("b")
    assert world.operator.silent() == []
    world.now += SILENCE_SECONDS + 1
    assert world.keeps_out("b")
    assert world.operator.silent() == ["a"]


def test_a_silent_replica_that_is_in_nobodys_way_is_left_alone(world):
    world.operator.hear("a", None)
    world.step()
    world.now += SILENCE_SECONDS + 1
    assert world.operator.silent() == []


def test_a_replica_that_crashes_in_its_turn_does_not_keep_the_gpu(world):
    world.engines["a"].requests = 1
    waking = msgspec.structs.replace(world.engines["a"].report(world.now), serving=False)
    world.operator.hear("a", waking)
    world.ask("b")
    world.settle("b")
    assert world.take_orders("a") == []
    world.operator.hear("a", msgspec.structs.replace(waking, crashes=(Crash("1", "WorkerStuck", ""),)))
    world.settle("b")
    assert world.take_orders("a")[-1].bytes < waking.footprint.minimum


def test_nobody_is_killed_for_a_ledger_that_cannot_be_written(world):
    world.operator = world.start_operator()
    world.write_faults += ["refused"] * 2
    for _ in range(2):
        world.hear("a")
        world.ask("b")
        world.now += SILENCE_SECONDS + 1
    assert world.operator.silent() == []


def test_a_deleted_pod_stays_booked_until_its_end_is_attested(world):
    world.operator.remove_replica("a")
    world.ask("b")
    assert world.keeps_out("b")
    assert (world.operator.departed(), world.operator.unaccounted()) == (["a"], [])
    world.now += 2 * SILENCE_SECONDS
    assert world.keeps_out("b")
    assert world.operator.unaccounted() == ["a"]
    world.end("a")
    world.settle()
    assert world.engines["b"].awake
    assert list(world.ledger.replicas) == ["b"]


def test_a_new_operator_leaves_the_awake_awake_and_deposes_the_old(world):
    old, before = world.operator, world.ledger
    world.operator = world.start_operator()
    world.settle()
    assert world.engines["a"].awake
    assert world.ledger.term > before.term
    assert world.ledger.epoch > before.epoch
    written = world.lease
    world.engines["b"].requests = 1
    world.hear("a", "b", operator=old)
    world.step(old)
    world.step(old)
    assert old not in world.operators
    assert world.lease == written


@pytest.mark.parametrize("text", [None, "", "{not json", '{"format":1}', FORMAT_1])
def test_a_ledger_that_cannot_be_trusted_is_treated_as_lost(world, text):
    world.lease = replace(world.lease, ledger=text, version="edited")
    world.operator.doubt()
    world.step()
    assert world.booking("a") == world.booking("b") == CAPACITY
    world.serve("b")


def test_format_1_opens_and_a_newer_one_is_never_overwritten():
    ledger = ledgers.decode(FORMAT_1, "u")
    assert ledger.replicas == {"ns/a": ledgers.Entry("p", booking=80, grant=10, epoch=9, incarnation="i")}
    assert ledgers.decode(ledgers.encode(ledger), "u") == ledger
    with pytest.raises(ledgers.NewerFormat):
        ledgers.decode('{"format":2,"anything":"else"}', "u")
