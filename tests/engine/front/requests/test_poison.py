from hotseat_engine.contract import GPU_FAULT, Problem
from hotseat_engine.front.requests.poison import CrashRecord
from hotseat_engine.front.workers.process import KILLED
from hotseat_engine.front.workers.watchdog import STOPPED


def after_deaths_at(lengths, reason, others_make=0):
    suspicion = CrashRecord()
    for count, length in enumerate(lengths):
        suspicion = suspicion.after(Problem(reason, ""), length, count * others_make)
    return suspicion


def test_a_request_is_isolated_after_two_deaths_and_not_after_one():
    assert after_deaths_at([10], "WorkerDied").isolate_until == 0
    assert after_deaths_at([10, 10], "WorkerDied").isolate_until > 10


def test_a_request_that_crashes_every_decode_is_proven_though_each_prefill_gains_a_token():
    assert after_deaths_at([10, 11, 12, 13], "WorkerDied").proven
    assert not after_deaths_at([10, 20, 30, 40], "WorkerDied").proven


def test_kills_from_outside_take_more_proof_and_stops_prove_nothing():
    assert not after_deaths_at(range(10, 30), KILLED).proven
    assert not after_deaths_at([10] * 7, KILLED).proven
    assert after_deaths_at([10] * 8, KILLED).proven, "as when the kernel's OOM killer answers its prompt"
    assert not after_deaths_at([10] * 20, STOPPED).proven


def test_a_sign_of_a_sick_gpu_is_a_requests_doing_only_while_others_run_well():
    alone = after_deaths_at([10] * 9, GPU_FAULT)
    assert (alone.proven, alone.explains) == (False, False)
    assert after_deaths_at([10] * 4, GPU_FAULT, others_make=1).proven
