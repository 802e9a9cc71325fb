"""Engines that run alone take turns on a device through vLLM's sleep routes. Two of them serve all tests."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from tests.asking import ask
from tests.models import write_tiny_model
from tests.processes import BIN, Server, free_port, serving, wait_for

ROUNDS = 100
# Each model has 12Mi of weights.
DEVICE = "--device=cpu:24Mi"
WEIGHTS = 12 * 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both models are in Hugging Face's cache layout, and the second has no refs."""
    folder = tmp_path_factory.mktemp("solo")
    for seed, name in enumerate("ab"):
        write_tiny_model(folder / f"models--org--{name}" / "snapshots" / "abc123", seed=seed, inner=16384)
    (folder / "models--org--a" / "refs").mkdir()
    (folder / "models--org--a" / "refs" / "main").write_text("abc123")
    return folder


@pytest.fixture(scope="module")
def race(folder, saboteur):
    """The script's output, and the two engines that it leaves running."""
    ports, log = [free_port(), free_port()], folder / "race.log"
    command = [Path(__file__).with_name("swap_race.sh"), folder / "models--org--a", ports[0]]
    command += [folder / "models--org--b", ports[1], ROUNDS, DEVICE, f"--state-dir={folder / 'state'}"]
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"}
    environment |= saboteur.environment
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [*map(str, command), "--wake-timeout=5"],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment,
            start_new_session=True,
        ) as script,
    ):
        try:
            lines = []
            while (line := script.stdout.readline()) not in ("", "done\n"):
                lines.append(line)
            assert line, log.read_text()[-3000:]
            fronts = {each.cmdline()[7]: each for each in psutil.Process(script.pid).children()}
            yield lines, [Server(fronts[str(port)], f"http://127.0.0.1:{port}", log) for port in ports]
        finally:
            os.killpg(script.pid, signal.SIGKILL)


@pytest.fixture
def pair(race):
    """The first is awake, and the second asleep."""
    a, b = race[1]
    assert (post(b, "/sleep"), post(a, "/wake_up")) == (200, 200)
    return a, b


@pytest.fixture
def engine(pair):
    return pair[0]


def post(engine, path, body=b""):
    return engine.http(path, body)[0]


def error(answer):
    return answer[0], json.loads(answer[1])["error"]


def sleeps(engine):
    return json.loads(engine.http("/is_sleeping")[1])["is_sleeping"]


def health(engine):
    return json.loads(engine.http("/health")[1])


def maps_its_image(engine, folder):
    return str(folder / "state" / "#") in Path(f"/proc/{engine.worker.pid}/maps").read_text()


def test_the_swap_race_passes_100_rounds_in_both_orders_of_calls(race):
    lines, engines = race
    texts = [json.loads(line)["choices"][0]["text"] for line in lines]
    assert texts[0] != texts[1]
    assert texts == texts[:2] * ROUNDS
    for engine in engines:
        assert engine.metric("hotseat_wake_seconds_count") > ROUNDS
        assert engine.metric("hotseat_worker_deaths_total") == 0


def test_calls_are_idempotent(engine):
    expected = ask(engine.api, 1)
    for path, asleep in [("/wake_up?tags=", False), ("/sleep", True), ("/wake_up", False)]:
        assert [(post(engine, path), sleeps(engine)) for _ in range(2)] == [(200, asleep)] * 2
    assert ask(engine.api, 1) == expected


def test_level_2_lets_go_of_the_image_and_level_1_takes_it_back(engine, folder):
    expected = ask(engine.api, 2)
    for path, body, level in [
        ("/sleep?level=2", b"", 2),
        ("/sleep", b'{"level": 1}', 1),
        ("/sleep", b'{"level": "2", "mode": null}', 2),
        ("/sleep", b"{}", 1),
    ]:
        assert (post(engine, path, body), maps_its_image(engine, folder)) == (200, level == 1)
        assert (post(engine, "/wake_up"), ask(engine.api, 2)) == (200, expected)
    assert (post(engine, "/sleep?level=1"), post(engine, "/sleep?level=2")) == (200, 200)
    assert not maps_its_image(engine, folder)


@pytest.mark.parametrize(("first", "second"), [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_a_half_woken_engine_holds_requests_and_says_that_it_sleeps(engine, first, second):
    expected = ask(engine.api, 1)
    post(engine, "/sleep")
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(ask, engine.api, 1)
        wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 1)
        assert (post(engine, f"/wake_up?tags={first}"), sleeps(engine)) == (200, True)
        assert (engine.metric("hotseat_held_bytes") >= WEIGHTS) == (first == "weights")
        assert engine.metric("vllm:num_requests_waiting") == 1
        assert (post(engine, "/wake_up", {"tags": [second]}), sleeps(engine)) == (200, False)
        assert held.result() == expected


def test_the_mode_says_what_becomes_of_open_requests(engine):
    def sleeping(mode):
        return lambda count: count == 1 and post(engine, f"/sleep?mode={mode}")

    assert ask(engine.api, 0, tokens=200, on_chunk=sleeping("wait")).completion_tokens == 200
    assert sleeps(engine)
    post(engine, "/wake_up")
    with pytest.raises(openai.APIError, match="mode=abort"):
        ask(engine.api, 0, tokens=4000, on_chunk=sleeping("abort"))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/sleep?level=3", b"", "level"),
        ("/sleep?level=%ff", b"", "level"),
        ("/sleep", {"level": True}, "level"),
        ("/sleep", {"level": [1]}, "level"),
        ("/sleep?level=1", {"level": 2}, "level"),
        ("/sleep?mode=later", b"", "mode"),
        ("/sleep", {"levl": 2}, "levl"),
        ("/sleep", b'{"\\ud800": 2}', "\\ud800"),
        ("/sleep", b"{level: 2}", None),
        ("/sleep", b"[" * 4000, None),
        ("/sleep", [2], None),
        ("/wake_up?tags=weights&tags=kv", b"", "tags"),
        ("/wake_up", {"tags": 1}, "tags"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_value_gets_a_400_that_names_it_and_moves_nothing(engine, path, body, param):
    status, said = error(engine.http(path, body))
    assert (status, said["param"], said["type"], sleeps(engine)) == (
        400,
        param,
        "invalid_request_error",
        False,
    )


def test_the_spec_has_the_parameters(engine):
    paths = json.loads(engine.http("/openapi.json")[1])["paths"]
    names = [each["name"] for path in ("/sleep", "/wake_up") for each in paths[path]["post"]["parameters"]]
    assert names == ["level", "mode", "tags"]


def test_concurrent_calls_all_succeed_and_spoil_no_answer(engine):
    expected = ask(engine.api, 1, tokens=100)
    paths = ["/sleep", "/wake_up", "/sleep?level=2", "/wake_up?tags=weights", "/wake_up"] * 8
    with ThreadPoolExecutor(9) as pool:
        answer = pool.submit(ask, engine.api, 1, tokens=100)
        assert set(pool.map(lambda path: post(engine, path), paths)) == {200}
        assert (post(engine, "/wake_up"), answer.result()) == (200, expected)


def test_a_wake_that_does_not_fit_is_refused_with_the_reason_and_stays_refused(pair):
    a, b = pair
    status, said = error(b.http("/wake_up", b""))
    assert (status, said["code"]) == (503, "out_of_memory")
    assert f"of 24Mi is free; model m on port {a.url.rpartition(':')[2]} has 19.2Mi" in said["message"]
    assert post(a, "/sleep") == 200
    assert (sleeps(b), health(b), b.metric("hotseat_grant_bytes")) == (
        True,
        {"state": "Asleep", "problem": None},
        4096,
    )
    assert (post(b, "/wake_up"), ask(b.api, 1).completion_tokens) == (200, 24)


@pytest.mark.parametrize(("foreign", "words"), [(False, "is free"), (True, "something else holds")])
def test_a_sleep_calls_off_a_wake_that_waits_for_an_engine_or_another_program(pair, saboteur, foreign, words):
    a, b = pair
    if foreign:
        post(a, "/sleep")
        saboteur.plan({"when": "growth", "room": 0})
    with ThreadPoolExecutor(1) as pool:
        waking = pool.submit(b.http, "/wake_up", b"")
        wait_for(lambda: words in str(health(b)))
        assert (post(b, "/sleep"), sleeps(b), waking.result()[0]) == (200, True, 409)
    saboteur.plan()
    assert post(a, "/wake_up") == 200


def test_engines_that_start_together_each_take_their_own_share(tmp_path):
    flags = [DEVICE, "--gpu-memory-utilization=0.4", "--served-model-name=m"]
    command = ["hotseat-engine", "serve", write_tiny_model(tmp_path / "m"), *flags]
    with serving(tmp_path, *command) as one, serving(tmp_path, *command) as other:
        for each in (one, other):
            each.wait_until(
                lambda each=each: (
                    health(each)["state"] == "Awake" and each.metric("hotseat_held_bytes") > 8 * 2**20
                )
            )
        assert one.metric("hotseat_held_bytes") == other.metric("hotseat_held_bytes") <= 0.4 * 24 * 2**20


def test_a_first_load_that_does_not_fit_sleeps_and_a_dead_engines_share_is_free(pair, folder):
    a, _ = pair
    flags = ["--served-model-name=m", DEVICE, "--enable-sleep-mode", "--wake-timeout=0.1"]
    # As a script for vLLM would have them.
    flags += ["--model", folder / "models--org--b", "--max_model_len", "2K", "--seed", 0, "--block-size", 16]
    with serving(folder, "hotseat-engine", "serve", *flags, VLLM_API_KEY="open-sesame") as c:
        key = {"Authorization": "Bearer open-sesame"}
        assert c.wait_until(lambda: c.http("/is_sleeping", **key)) == (200, '{"is_sleeping":true}')
        assert (c.http("/health")[0], c.workers, post(c, "/wake_up")) == (503, [], 401)
        assert "has 19.2Mi" in health(c)["problem"]
        assert c.http("/wake_up", b"", **key)[0] == 503

        a.process.kill()
        wait_for(lambda: c.http("/wake_up", b"", **key)[0] == 200, 60)
        assert health(c) == {"state": "Awake", "problem": None}
        assert c.api.with_options(api_key="open-sesame").models.list().data[0].max_model_len == 2048
    assert "--seed has no effect" in c.log.read_text()
    assert "sesame" not in c.log.read_text()
    assert len(list((folder / "state").glob("*/*.share"))) == 1, "only the sleeper's is left"
