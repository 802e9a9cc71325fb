"""Whatever happens to an engine's worker, its clients see a pause. The faults come from outside."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.asking import ask
from tests.models import write_tiny_model
from tests.processes import engine_alone, wait_for

STEP_TIMEOUT = 3
# Slow enough that a fault in mid-stream meets work still to do.
PACE = {"sleep": 0.01}


@pytest.fixture(scope="module")
def running(tmp_path_factory, saboteur):
    folder = tmp_path_factory.mktemp("engine")
    model = write_tiny_model(folder / "model", max_position_embeddings=8448)
    flags = ["--device=cpu:64Mi", "--max-num-seqs=4", f"--step-timeout={STEP_TIMEOUT}", "--enable-sleep-mode"]
    with engine_alone(folder, model, *flags, **saboteur.environment) as engine:
        yield engine


@pytest.fixture(scope="module")
def undisturbed(running):
    return hundred(running)


def hundred(engine, count=100):
    """Sends `count` requests at once and returns each answer or error. Every fifth is not streamed."""
    api = engine.api

    def outcome(seed):
        try:
            return ask(api, seed, stream=seed % 5 > 0)
        except openai.APIError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(outcome, range(count)))


def reports(engine):
    return [line.partition(" ERROR ")[2] for line in engine.log.read_text().splitlines() if "rank 0" in line]


def health(engine):
    status, body = engine.http("/health")
    return status, json.loads(body)["state"]


def test_each_bad_index_costs_one_restart_and_every_request_completes(undisturbed, engine, saboteur):
    saboteur.plan(
        {"seed": 20, "position": 20, "times": 1, "token": -1},
        {"seed": 70, "position": 25, "times": 1, "error": "CUDA error: device-side assert triggered"},
    )
    assert hundred(engine) == undisturbed
    assert saboteur.struck == [1, 1]
    assert sorted(report.partition(":")[0] for report in reports(engine)) == ["ProgramFault", "WorkerFailed"]
    assert any("sequences up to" in report and "not of the GPU" in report for report in reports(engine))
    assert "secret" not in engine.log.read_text()


def test_a_hung_step_is_told_from_slow_ones_and_every_request_completes(undisturbed, engine, saboteur):
    def long_one():
        return ask(engine.api, 1000, prompt="long " * 1636)

    expected = long_one()
    saboteur.plan({"position": 8192, "times": 1, "sleep": 3600}, {"seed": 1000, "times": 6, "sleep": 0.7})
    with ThreadPoolExecutor(1) as pool:
        long_answer = pool.submit(long_one)
        wait_for(lambda: saboteur.struck[1])
        assert [*hundred(engine, 99), long_answer.result()] == [*undisturbed[:99], expected]
    assert saboteur.struck == [1, 6]
    (report,) = reports(engine)
    assert report.startswith("WorkerStuck")
    assert "up to 8193 long" in report


def test_a_prefill_and_a_load_may_take_longer_than_a_decode_step(engine, saboteur):
    saboteur.plan({"when": "start", "sleep": STEP_TIMEOUT + 1}, {"tokens": 500, "sleep": STEP_TIMEOUT + 1})
    engine.worker.kill()
    assert ask(engine.api, 2000, prompt="slow " * 101).completion_tokens == 24
    assert saboteur.struck == [1, 1]
    assert len(reports(engine)) == 1


def test_a_stream_outlives_a_kill_a_stop_and_more_kills(engine, saboteur):
    def harm(count):
        if count in harms:
            getattr(engine.worker, harms[count])()
        if count == max(harms):
            saboteur.plan()

    expected = ask(engine.api, 7, tokens=200)
    harms = {5: "kill", 25: "suspend", 45: "kill", 65: "terminate"}
    saboteur.plan({"sleep": 0.03})
    assert ask(engine.api, 7, tokens=200, on_chunk=harm) == expected
    kinds = [report.partition(":")[0] for report in reports(engine)]
    assert kinds == ["WorkerKilled", "WorkerStopped", "WorkerKilled", "WorkerKilled"]
    assert "signal 9" in reports(engine)[0]


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_a_stream_outlives_harm_to_every_process_under_its_front(undisturbed, engine, saboteur, harm):
    saboteur.plan({"position": 12, "times": 1, "sleep": 2})
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, engine.api, 2)
        wait_for(lambda: saboteur.struck[0])
        for process in engine.descendants():
            getattr(process, harm)()
        assert answer.result() == undisturbed[2]
    assert (len(reports(engine)), len(engine.descendants())) == (1, 2)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"segfault": True}, "signal 11"),
        ({"error": "CUDA error: unspecified launch failure"}, "launch failure"),
    ],
    ids=["a segfault", "what looks like a sick GPU"],
)
def test_a_poison_request_alone_gets_a_500(undisturbed, engine, saboteur, fault, words):
    saboteur.plan({"seed": 5} | fault, PACE)
    outcomes = hundred(engine, 12)
    poison = outcomes.pop(5)
    assert (poison.status_code, poison.code) == (500, "poison")
    assert words in poison.message
    assert outcomes == undisturbed[:5] + undisturbed[6:12]
    assert len(reports(engine)) == 4


def test_nan_logits_fail_that_request_only(undisturbed, engine, saboteur):
    saboteur.plan({"seed": 2, "position": 12, "nan": True})
    outcomes = hundred(engine, 4)
    assert "NaN" in str(outcomes.pop(2))
    assert (outcomes, reports(engine)) == ([undisturbed[n] for n in (0, 1, 3)], [])


def test_out_of_memory_in_a_wake_is_survived(undisturbed, engine, saboteur):
    worker = engine.worker
    engine.http("/sleep", b"")
    saboteur.plan({"when": "growth", "room": 0})
    with ThreadPoolExecutor(2) as pool:
        waking, held = pool.submit(engine.http, "/wake_up", b""), pool.submit(ask, engine.api, 1)
        wait_for(lambda: "something else holds the device" in engine.http("/health")[1])
        assert json.loads(engine.http("/is_sleeping")[1])["is_sleeping"]
        saboteur.plan({"when": "growth", "room": 4 * 2**20})
        assert (waking.result()[0], held.result()) == (200, undisturbed[1])
    assert engine.metric("hotseat_degraded") == 1, "it has less KV than its grant"
    saboteur.plan()
    wait_for(lambda: engine.metric("hotseat_degraded") == 0)
    assert engine.worker == worker


def test_out_of_memory_in_a_step_is_survived_with_smaller_steps(undisturbed, engine, saboteur):
    saboteur.plan({"tokens": 3, "error": "CUDA out of memory. Tried to allocate 2.00 GiB"})
    assert hundred(engine, 8) == undisturbed[:8]
    assert saboteur.struck[0] > 0
    assert reports(engine) == []


def test_a_sleeper_whose_worker_died_does_not_say_that_it_is_well(undisturbed, engine):
    engine.http("/sleep", b"")
    engine.worker.kill()
    wait_for(lambda: health(engine) == (503, "Pending"))
    assert engine.http("/is_sleeping")[0] == 503
    assert 'state="Pending"} 1.0' in engine.http("/metrics")[1]
    assert engine.http("/wake_up", b"")[0] == 200
    assert (health(engine), ask(engine.api, 1)) == ((200, "Awake"), undisturbed[1])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"error": "CUDA error: unspecified launch failure"}, "GPUFault"),
        # The worker's own first steps are too small to meet this one, which every request does.
        ({"tokens": 8, "error": "CUDA error: an illegal memory access was encountered"}, "ProgramFault"),
    ],
)
def test_a_worker_that_cannot_stay_up_fails_the_model_until_the_cause_goes(
    undisturbed, engine, saboteur, fault, reason
):
    engine.http("/sleep", b"")
    saboteur.plan(fault)
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(hundred, engine, 11)
        wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 11)
        engine.http("/wake_up", b"")
    assert all(fault["error"] in str(outcome) for outcome in outcomes.result())
    for refusal in outcomes.result()[::5]:
        assert (refusal.status_code, refusal.response.headers["Retry-After"]) == (503, "5")
    assert health(engine) == (503, "Failed")
    assert {report.partition(":")[0] for report in reports(engine)} == {reason}
    saboteur.plan()
    engine.wait_until(lambda: health(engine) == (200, "Awake"))
    assert ask(engine.api, 1) == undisturbed[1]
