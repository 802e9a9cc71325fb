from hotseat_engine.contract import Problem
from hotseat_engine.front.blame import Suspicion
from hotseat_engine.front.process import KILLED


def after_deaths_at(lengths, reason):
    suspicion = Suspicion()
    for length in lengths:
        suspicion = suspicion.after(Problem(reason, ""), length)
    return suspicion


def test_one_death_is_chance_and_two_run_the_request_apart():
    assert after_deaths_at([10], "WorkerDied").apart_until == 0
    assert after_deaths_at([10, 10], "WorkerDied").apart_until > 10


def test_a_request_that_crashes_every_decode_is_proven_though_each_prefill_gains_a_token():
    assert after_deaths_at([10, 11, 12, 13], "WorkerDied").proven
    assert not after_deaths_at([10, 20, 30, 40], "WorkerDied").proven


def test_kills_from_outside_prove_nothing_while_the_request_moves():
    assert not after_deaths_at(range(10, 30), KILLED).proven
    assert after_deaths_at([10] * 4, KILLED).proven
