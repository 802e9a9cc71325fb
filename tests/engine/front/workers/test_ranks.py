"""A real engine on four CPU ranks, with experts and a vision tower, and with fewer KV heads than ranks."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hotseat_engine.front.grants.booking_files import BookingFile
from hotseat_engine.ipc.messages import LogitsParams, SamplingParams
from tests.asking import ask, at_once, image_part
from tests.engine.vision_models import picture, save_vision
from tests.engine.worker.inprocess import worker_of
from tests.processes import engine_alone, gone, wait_for

RANKS, MEMORY, STEP_TIMEOUT = 4, 64 * 2**20, 4
SCHEMA = {
    "type": "object",
    "properties": {"sick": {"type": "boolean"}, "rank": {"enum": [3, 4]}},
    "required": ["sick", "rank"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save_vision("qwen3-vl moe", folder / "model", max_position_embeddings=8448)
    return folder


@pytest.fixture(scope="module")
def running(folder, saboteur):
    flags = [f"-tp={RANKS}", "--enable-expert-parallel", f"--device=cpu:{MEMORY}", "--enable-sleep-mode"]
    flags += [f"--step-timeout={STEP_TIMEOUT}", "--kv-offloading-size=0.01", "--wake-timeout=1"]
    with engine_alone(folder, folder / "model", *flags, **saboteur.environment) as engine:
        yield engine
        processes = engine.descendants()
        engine.process.kill()
        wait_for(lambda: gone(processes))


@pytest.fixture(scope="module")
def undisturbed(running):
    return at_once(running.api, 100, tokens=12)


def test_four_ranks_give_the_tokens_and_the_prompt_scores_of_one(folder, engine):
    prompt = list(range(40, 80))
    with worker_of(folder / "model") as one:
        logits_params = LogitsParams(len(prompt), logprobs=0, score_prompt=True)
        (tokens,) = one.answers(
            [one.order(prompt, 8, SamplingParams(1.0, seed=3), logits_params=logits_params)]
        )
    answer = engine.api.completions.create(
        model="m", prompt=prompt, max_tokens=8, seed=3, echo=True, logprobs=0, extra_body={"ignore_eos": True}
    )
    expected = [score.logprob for score in tokens[0].prompt_scores + [token.score for token in tokens]]
    assert answer.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_ranks_listen_on_loopback_only_and_name_no_shared_memory(engine):
    assert len(engine.workers) == RANKS
    for worker in engine.workers:
        assert {connection.laddr.ip for connection in worker.net_connections()} == {"127.0.0.1"}
        opened = [os.path.realpath(each) for each in Path(f"/proc/{worker.pid}/fd").iterdir()]
        assert not [each for each in opened + [m.path for m in worker.memory_maps()] if "/dev/shm/" in each]


def structured_answers(server):
    """Sixteen answers to one or two pictures each."""

    def answer(seed):
        shape = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
        # Together they take several chunks.
        images = [image_part(picture(64, 48, seed + each)) for each in range(1 + seed % 2)]
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": "look" * 15}]}]
        whole = api.chat.completions.create(model="m", messages=messages, seed=seed, response_format=shape)
        return whole.choices[0].message.content

    with server.api as api, ThreadPoolExecutor(16) as pool:
        return list(pool.map(answer, range(16)))


def test_a_lost_rank_is_named_and_every_structured_answer_to_images_completes(engine, saboteur):
    expected, before, front = structured_answers(engine), engine.workers, psutil.Process(engine.process.pid)
    assert all(json.loads(each).keys() == {"sick", "rank"} for each in expected)
    held = len(engine.descendants()), len(front.open_files())
    saboteur.plan(
        {"rank": 2, "seed": 1, "times": 1, "error": "CUDA error: unspecified launch failure"},
        {"rank": 3, "seed": 9, "position": 184, "times": 1, "signal": "SIGKILL"},
    )
    assert structured_answers(engine) == expected
    assert sorted(engine.crashes) == [("GPUFault", "rank 2"), ("WorkerKilled", "rank 3")]
    assert (gone(before), len(engine.descendants()), len(front.open_files())) == (True, *held)


def test_a_rank_that_stops_in_a_long_request_is_named_and_every_request_completes(
    undisturbed, engine, saboteur
):
    def long_one():
        return ask(engine.api, 1000, prompt="long " * 1637, tokens=12)

    expected, before, front = long_one(), engine.workers, psutil.Process(engine.process.pid)
    held = len(engine.descendants()), len(front.open_files())
    saboteur.plan({"rank": 1, "position": 8192, "times": 1, "signal": "SIGSTOP"})
    with ThreadPoolExecutor(1) as pool:
        long_answer = pool.submit(long_one)
        wait_for(lambda: saboteur.struck[0])
        assert [*at_once(engine.api, 99, tokens=12), long_answer.result()] == [*undisturbed[:99], expected]
    assert engine.crashes == [("WorkerStopped", "rank 1")]
    assert (gone(before), len(engine.descendants()), len(front.open_files())) == (True, *held)


def test_a_rank_that_hangs_and_one_that_is_stopped_while_idle_are_noticed(undisturbed, engine, saboteur):
    saboteur.plan({"rank": 3, "position": 12, "times": 1, "sleep": 3600})
    assert ask(engine.api, 2, tokens=12) == undisturbed[2]
    max(engine.workers, key=psutil.Process.create_time).suspend()
    wait_for(lambda: len(engine.crashes) == 2)
    assert (engine.crashes[0], engine.crashes[1][0]) == (("WorkerStuck", "all ranks"), "WorkerStopped")


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_in_mid_stream_preempts_every_ranks_kv(undisturbed, engine, saboteur, level):
    computed = engine.metric("hotseat_computed_tokens_total")
    saboteur.plan({"sleep": 0.1})

    def sleep_once(chunks):
        if chunks == 1:
            assert engine.http(f"/sleep?level={level}", b"")[0] == 200
            assert engine.metric("vllm:num_requests_waiting") == 1
            saboteur.plan()
            assert engine.http("/wake_up", b"")[0] == 200

    answer = ask(engine.api, 4, tokens=12, on_chunk=sleep_once)
    assert answer == undisturbed[4]
    assert engine.metric("hotseat_computed_tokens_total") - computed == answer.prompt_tokens + 11


def test_a_wake_takes_every_device_or_none(folder, undisturbed, engine, saboteur):
    def bookings():
        return {json.loads(each.read_text())["booking"] for each in (folder / "state").glob("*/*.share")}

    workers = engine.workers
    engine.http("/sleep", b"")
    (asleep,) = bookings()
    neighbour = BookingFile(folder / "state" / f"cpu-{MEMORY}-2", "the neighbour", MEMORY)
    assert neighbour.grow(1, MEMORY) is None
    status, body = engine.http("/wake_up", b"")
    assert (status, "the neighbour has" in body, bookings()) == (503, True, {asleep, neighbour.booking})
    neighbour.close()

    saboteur.plan({"when": "growth", "rank": 3, "room": 0})
    status, body = engine.http("/wake_up", b"")
    assert (status, "on rank 3" in body) == (503, True)
    saboteur.plan()
    wait_for(lambda: engine.http("/wake_up", b"")[0] == 200)
    assert (ask(engine.api, 1, tokens=12), engine.workers) == (undisturbed[1], workers)
