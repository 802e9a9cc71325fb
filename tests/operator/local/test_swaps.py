"""Swaps under `hotseat up`, of a plain model, one that sleeps on disk and stops, and an embedder."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import batching
from tests.asking import ask, embed
from tests.models import write_tiny_model
from tests.operator.commands import hotseat
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder
from tests.processes import serving

MAX_WAIT = 2


@pytest.fixture(scope="module")
def up(tmp_path_factory, saboteur):
    folder = tmp_path_factory.mktemp("up")
    model = str(write_tiny_model(folder / "model", inner=16384))
    file = write(
        folder,
        manifest("a", model=model, sharing={"maxWait": f"{MAX_WAIT}s"}),
        manifest(
            "b", model=model, sharing={"sleepLevel": 2, "stopAfter": "1s"}, args=["--kv-offloading-size", "0"]
        ),
        manifest("embedder", model=str(write_embedder(folder / "embedder", max_position_embeddings=65536))),
    )
    with serving(folder, "hotseat", "up", "-f", file, "--device=cpu:20Mi", **saboteur.environment) as up:
        up.wait_until(lambda: [model["ready"] for model in status(up)["models"]] == [True] * 3)
        yield up


def test_a_long_prompt_is_still_cached_after_a_swap_only_where_kv_is_offloaded(up):
    api = up.api
    answers = [api.completions.create(model=name, prompt="x" * 170, temperature=0) for name in "abab"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 160, 0]
    assert len({answer.choices[0].text for answer in answers}) == 1


def test_an_idle_model_is_stopped_stays_ready_and_answers_as_before(up):
    before = ask(up.api, 1, model="b")
    up.wait_until(lambda: states(up)["b"] == ["Stopped"])
    assert (len(up.workers), status(up)["models"][1]["ready"]) == (2, True)
    assert ask(up.api, 1, model="b") == before


def test_each_round_of_bench_swap_is_a_turn(up):
    turns = status(up)["gpus"][0]["transitions"]
    result = hotseat("bench", "swap", "--url", up.url, "--rounds=6", "--completions", "-o", "json")
    shown = json.loads(result.stdout)
    assert (result.exit_code, shown["models"], shown["switches"], shown["failures"]) == (0, ["a", "b"], 6, 0)
    assert 0 < shown["switchSeconds"]["p50"] <= shown["switchSeconds"]["p99"]
    assert status(up)["gpus"][0]["transitions"] >= turns + 6


def test_the_status_and_bench_swap_know_an_embedder(up):
    head, *rows = hotseat("status", "--url", up.url).stdout.splitlines()[-4:]
    assert [(row.split()[0], row[head.index("TASK") :].split()[0]) for row in rows] == [
        ("a", "generate"),
        ("b", "generate"),
        ("embedder", "embed"),
    ]
    result = hotseat(
        "bench", "swap", "--url", up.url, "--rounds=2", "-m", "a", "-m", "embedder", "-o", "json"
    )
    assert (result.exit_code, json.loads(result.stdout)["switches"]) == (0, 2)


def test_a_bulk_embedding_job_keeps_no_chat_waiting_past_its_max_wait(up, saboteur):
    """The job's steps are slowed, so that it outlasts the chats however fast this machine is."""
    texts = [str(number) for number in range(3000)]
    saboteur.plan({"model": "/embedder/", "sleep": 0.2})
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(embed, up.api, texts, model="embedder")
        for _ in range(2):
            steps = saboteur.struck[0]
            up.wait_until(lambda steps=steps: saboteur.struck[0] > steps and states(up)["a"] == ["Asleep"])
            began = time.monotonic()
            ask(up.api, 1, model="a", tokens=1)
            assert (time.monotonic() - began < MAX_WAIT, job.done()) == (True, False)
        saboteur.plan()
    np.testing.assert_allclose(job.result()[::100], embed(up.api, texts[::100], model="embedder"), atol=1e-5)


@pytest.mark.parametrize(("window", "due"), [("24h", False), ("20s", True)])
def test_a_chat_keeps_its_max_wait_beside_a_batch_which_gets_turns_only_once_it_is_due(
    up, saboteur, window, due
):
    """Steps are slowed, so that the chat is never idle and outlasts the batch's slack on any machine."""
    api, arrivals, returns, done = up.api, [], [], []
    texts = [f"line {number}" for number in range(8)]
    expected = embed(api, texts, model="embedder")
    saboteur.plan({"model": "/model/", "sleep": 0.05})
    batches = []

    def on_chunk(count):
        arrivals.append(time.monotonic())
        if count == 1:
            bodies = [{"model": "embedder", "input": text} for text in texts]
            batches.append(batching.submit(api, bodies, "/v1/embeddings", window))
        if count % 20 == 0:
            done.append(api.batches.retrieve(batches[0].id).request_counts.completed)
            if done[-1] or (not due and len(done) == 3):
                saboteur.plan()
        returns.append(time.monotonic())

    ask(api, 1, model="a", tokens=300, on_chunk=on_chunk)
    assert max(np.subtract(arrivals[1:], returns[:-1])) < MAX_WAIT
    assert done[-1] if due else done[:3] == [0, 0, 0]
    output, _ = batching.results(api, batching.ended(api, batches[0]))
    rows = {int(line["custom_id"]): line["response"]["body"]["data"][0]["embedding"] for line in output}
    np.testing.assert_allclose([rows[index] for index in range(8)], expected, atol=1e-5)


def test_a_swap_shows_in_the_logs_as_one_requests_pause_and_anothers_wait(up, saboteur):
    def interrupt(chunks):
        if chunks == 1:
            ask(up.api, 1, model="a", tokens=1, extra_headers={"X-Request-Id": "short"})
            saboteur.plan()

    def seconds(model, request, part):
        line = rf"request {request}: .*{part} ([\d.]+)"
        return float(
            up.wait_until(lambda: re.search(line, hotseat("logs", model, "--url", up.url).stdout))[1]
        )

    saboteur.plan({"sleep": 0.1})
    ask(up.api, 1, model="b", tokens=60, on_chunk=interrupt, extra_headers={"X-Request-Id": "long"})
    assert seconds("b", "long", "paused") > 0.1
    assert seconds("a", "short", "GPU wait") > seconds("a", "short", "paused") == 0
