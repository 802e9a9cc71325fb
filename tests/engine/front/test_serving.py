"""A tiny model's engine, run alone with an API key and little KV. The last test ends it with SIGTERM."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.asking import ask
from tests.processes import engine_alone


@pytest.fixture(scope="module")
def engine(tmp_path_factory, tiny_model):
    flags = ["--device=cpu:64Mi", "--api-key=secret", "--enable-sleep-mode"]
    small = ["--num-gpu-blocks-override=32", "--max-num-batched-tokens=48", "--max-num-seqs=8"]
    with engine_alone(tmp_path_factory.mktemp("engine"), tiny_model, *flags, *small) as engine:
        yield engine


@pytest.fixture(scope="module")
def api(engine):
    return engine.api.with_options(api_key="secret")


def test_an_api_key_guards_the_api(engine):
    with pytest.raises(openai.AuthenticationError):
        ask(engine.api, 0)


def test_a_seed_repeats_a_sample_and_top_k_and_top_p_narrow_it(api):
    def text(**settings):
        body = {"temperature": 1.5, "ignore_eos": True} | settings
        return api.completions.create(model="m", prompt="Once upon a time", extra_body=body).choices[0].text

    assert text(seed=-1) == text(seed=-1) != text(seed=2)
    assert text(temperature=0) == text(top_k=1) == text(top_p=1e-6) == text(min_p=1.0) != text(seed=2)


def test_a_batch_too_large_for_kv_is_preempted_and_answers_as_if_alone(engine, api):
    def answer(seed):
        return ask(api, seed, prompt=list(range(20 * seed, 20 * seed + 60)), tokens=40, stream=False)

    assert engine.http("/sleep", b"", Authorization="Bearer secret")[0] == 200
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(answer, range(8))
        engine.wait_until(lambda: engine.metric("vllm:num_requests_waiting") == 8)
        assert engine.http("/wake_up", b"", Authorization="Bearer secret")[0] == 200
        together = list(answers)
    assert engine.metric("vllm:num_preemptions_total") > 0
    assert together == list(map(answer, range(8)))


def test_sigterm_lets_a_stream_finish(engine, api):
    worker = engine.worker
    answer = ask(api, 0, tokens=400, on_chunk=lambda count: count == 1 and engine.process.terminate())
    assert (answer.completion_tokens, engine.process.wait(30), worker.is_running()) == (400, 0, False)
