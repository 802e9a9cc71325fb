"""Batches on real engines, under `hotseat up`."""

import subprocess
import sys

import psutil
import pytest

from tests.asking import ask, embed
from tests.batching import ended, results, submit, when
from tests.models import write_tiny_model
from tests.operator.local.machines import states, status, write
from tests.operator.resources import manifest
from tests.pooling_models import write_embedder
from tests.processes import ROOT, gone, serving, wait_for

pytestmark = pytest.mark.long

MAX_WAIT = 2
# These are the names in the example.
A, B = "smol-135m", "smol-360m"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model"), inner=16384))


@pytest.fixture(scope="module")
def up(tmp_path_factory, model, saboteur):
    """Only one of the models fits at a time."""
    folder = tmp_path_factory.mktemp("up")
    embedder = write_embedder(folder / "embedder", max_position_embeddings=65536)
    sharing = {"maxWait": f"{MAX_WAIT}s"}
    chats = [manifest(name, model=model, sharing=sharing, args=["--max-num-seqs=8"]) for name in (A, B)]
    file = write(folder, *chats, manifest("embedder", model=str(embedder)))
    with serving(folder, "hotseat", "up", "-f", file, "--device=cpu:20Mi", **saboteur.environment) as up:
        wait_until_ready(up)
        yield up


def wait_until_ready(up):
    up.wait_until(lambda: all(model["ready"] for model in status(up)["models"]))


def turns(up):
    return status(up)["gpus"][0]["transitions"]


def completions(model, count, tokens=4):
    fixed = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return [fixed | {"prompt": f"secret {index}"} for index in range(count)]


def test_the_example_runs_two_models_with_one_swap(up):
    ask(up.api, 0, model=B, tokens=1)
    before, command = turns(up), [sys.executable, ROOT / "examples" / "batch.py"]
    printed = subprocess.check_output(command, env={"OPENAI_BASE_URL": f"{up.url}/v1"}, text=True)
    assert printed.splitlines()[-1] == "completed: 8 of 8 answered"
    assert turns(up) == before + 1


def test_lines_of_each_endpoint_get_what_a_request_gets_and_count_in_usage(up):
    api, texts = up.api, ["one", "two", "three"]

    def answer(endpoint, **body):
        batch = ended(api, submit(api, [body], endpoint))
        (line,), _ = results(api, batch)
        return line["response"]["body"], batch.usage

    body, usage = answer("/v1/embeddings", model="embedder", input=texts)
    assert [each["embedding"] for each in body["data"]] == pytest.approx(embed(api, texts, model="embedder"))
    assert usage.total_tokens == body["usage"]["total_tokens"] > 0

    first = api.responses.create(model=A, input="Hello", max_output_tokens=4)
    request = {"model": A, "input": "More", "previous_response_id": first.id, "max_output_tokens": 4}
    body, usage = answer("/v1/responses", **request, temperature=0, stream=True)
    direct = api.responses.create(**request, temperature=0)
    assert api.responses.retrieve(body["id"]).output_text == direct.output_text
    assert (usage.input_tokens, usage.output_tokens) == (
        direct.usage.input_tokens,
        direct.usage.output_tokens,
    )

    counted = up.metric("hotseat_gateway_tokens_total")
    messages = [{"role": "user", "content": "Hello"}]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    body, usage = answer("/v1/chat/completions", model=A, messages=messages, max_tokens=4, **streaming)
    assert body["object"] == "chat.completion"
    assert up.metric("hotseat_gateway_tokens_total") >= counted + usage.total_tokens > counted


def test_a_chat_keeps_its_max_wait_beside_a_batch_that_is_behind(up, saboteur):
    def waited():
        return up.metric("hotseat_gpu_wait_seconds_sum", model_name=A)

    api = up.api
    saboteur.plan({"sleep": 0.05})
    batch = submit(api, completions(B, 5000, tokens=8), window="60s")
    try:
        warned = when(api, batch, lambda now: now.errors and now.request_counts.completed, seconds=30)
        assert warned.errors.data[0].code == "deadline_at_risk"
        for _ in range(3):
            up.wait_until(lambda: states(up)[A] != ["Awake"])
            before, done = waited(), api.batches.retrieve(batch.id).request_counts.completed
            ask(api, 1, model=A, tokens=1)
            assert 0 < waited() - before < MAX_WAIT
            when(api, batch, lambda now, done=done: now.request_counts.completed > done + 8)
    finally:
        saboteur.plan()
        api.batches.cancel(batch.id)
    assert results(api, ended(api, batch))


def test_a_batch_outlives_a_kill_of_hotseat_up(tmp_path, model):
    arguments = [
        "up",
        "-f",
        write(tmp_path, manifest(model=model, args=["--max-num-seqs=8"])),
        "--device=cpu:20Mi",
    ]
    with serving(tmp_path, "hotseat", *arguments) as up:
        up.wait_until(lambda: up.http("/health"))
        batch = submit(up.api, completions("m", 400))
        assert when(up.api, batch, lambda now: now.request_counts.completed).status == "in_progress"
        processes = [psutil.Process(up.process.pid), *up.descendants()]
        up.process.kill()
        wait_for(lambda: gone(processes))
    with serving(tmp_path, "hotseat", *arguments) as up:
        up.wait_until(lambda: up.http("/health"))
        output, errors = results(up.api, ended(up.api, batch))
    assert (len(output), errors) == (400, [])
