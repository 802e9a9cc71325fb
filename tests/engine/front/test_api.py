"""The OpenAI API of an engine run alone, with a real model in float32 and the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models import SMOL_135M
from tests.processes import anonymous_memory, engine_alone, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LONG = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    flags = ["--dtype=float32", "--device=cpu:1Gi", "--enable-sleep-mode"]
    small = ["--num-gpu-blocks-override=32", "--max-num-batched-tokens=48", "--max-num-seqs=8"]
    with engine_alone(tmp_path_factory.mktemp("engine"), SMOL_135M, *flags, *small) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL_135M)


def chat(engine, **settings):
    return engine.api.chat.completions.create(
        **{"model": "m", "messages": QUESTION, "temperature": 0} | settings
    )


def complete(engine, prompt="Once upon a time", **settings):
    return engine.api.completions.create(**{"model": "m", "prompt": prompt, "temperature": 0} | settings)


def text(engine, *prompt, **settings):
    return complete(engine, *prompt, **settings).choices[0].text


def test_a_chat_gets_what_transformers_makes_of_the_models_template(engine, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(SMOL_135M, dtype=torch.float32)
    length = prompt["input_ids"].shape[1]
    expected = reference.generate(**prompt, max_new_tokens=24, do_sample=False)[0, length:]
    answer = chat(engine, max_completion_tokens=24)
    assert answer.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.choices[0].finish_reason == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(expected))


def test_a_stream_has_the_same_text_and_usage(engine):
    whole = chat(engine, max_tokens=12)
    *chunks, last = chat(engine, max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert "".join(chunk.choices[0].text for chunk in complete(engine, stream=True)) == text(engine)


def test_a_prompt_may_be_token_ids_and_content_may_be_parts(engine, tokenizer):
    assert text(engine, tokenizer.encode("Once upon a time"), max_tokens=4) == text(engine, max_tokens=4)
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert chat(engine, messages=parts, max_tokens=4).choices == chat(engine, max_tokens=4).choices


def test_a_stop_string_ends_the_text_before_it(engine):
    whole = text(engine)
    stop = whole[9:20]
    choice = complete(engine, stop=["never", stop]).choices[0]
    assert (choice.text, choice.finish_reason) == (whole[:9], "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(engine, stop=stop, stream=True)) == whole[:9]


def test_a_seed_repeats_a_sample_and_top_k_and_top_p_narrow_it(engine):
    hot = {"temperature": 1.5, "max_tokens": 8}
    assert text(engine, seed=-1, **hot) == text(engine, seed=-1, **hot) != text(engine, seed=2, **hot)
    greedy = text(engine, max_tokens=8)
    assert text(engine, extra_body={"top_k": 1}, **hot) == greedy == text(engine, top_p=1e-6, **hot)


def test_a_repeated_prompt_comes_from_the_prefix_cache(engine):
    prompt, hits = list(range(1000, 1070)), engine.metric("vllm:prefix_cache_hits_total")
    first, second = complete(engine, prompt, max_tokens=4), complete(engine, prompt, max_tokens=4)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 64]
    assert first.choices == second.choices
    assert engine.metric("vllm:prefix_cache_hits_total") == hits + 64


def test_a_batch_too_large_for_kv_is_preempted_and_answers_as_if_alone(engine):
    def ask(n):
        settings = {"max_tokens": 40, "temperature": n % 2, "seed": n, "extra_body": {"ignore_eos": True}}
        return text(engine, list(range(2000 + 100 * n, 2060 + 100 * n)), **settings)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert engine.metric("vllm:num_preemptions_total") > 0
    assert [together[n] for n in (0, 5, 7)] == [ask(n) for n in (0, 5, 7)]


def test_a_client_that_leaves_frees_its_blocks(engine):
    made = engine.metric("vllm:request_success_total")
    with complete(engine, stream=True, **LONG) as stream:
        next(stream)
        assert engine.metric("vllm:num_requests_running") == 1
    with pytest.raises(openai.APITimeoutError):
        complete(engine, timeout=0.2, **LONG)
    wait_for(
        lambda: engine.metric("vllm:kv_cache_usage_perc") + engine.metric("vllm:num_requests_running") == 0
    )
    assert engine.metric("vllm:request_success_total") == made


def test_sleep_returns_the_memory_and_a_request_is_held_until_the_wake(engine):
    expected, awake = text(engine), anonymous_memory(engine.worker)
    assert engine.http("/sleep?level=1", b"")[0] == 200
    assert json.loads(engine.http("/is_sleeping")[1]) == {"is_sleeping": True}
    assert awake - anonymous_memory(engine.worker) > 135e6 * 4 * 0.98
    assert engine.http("/health")[0] == 200
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(text, engine)
        wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 1)
        assert engine.http("/wake_up", b"")[0] == 200
        assert held.result() == expected


def test_the_model_is_listed_and_an_unknown_one_is_told_of_it(engine):
    assert [(model.id, model.max_model_len) for model in engine.api.models.list()] == [("m", 512)]
    with pytest.raises(openai.NotFoundError, match="this server has: m"):
        chat(engine, model="other")


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("chat/completions", b"{broken", None),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', None),
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": []}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
        ),
        ("chat/completions", {"messages": QUESTION, "temperature": "hot"}, "temperature"),
        ("chat/completions", {"messages": QUESTION, "top_p": 1.5}, "top_p"),
        ("chat/completions", {"messages": QUESTION, "max_tokens": 0}, "max_tokens"),
        ("chat/completions", {"messages": QUESTION, "max_tokens": 10**30}, "max_tokens"),
        ("chat/completions", {"messages": QUESTION, "n": 2}, "n"),
        (
            "chat/completions",
            {"messages": QUESTION, "response_format": {"type": "json_object"}},
            "response_format",
        ),
        (
            "chat/completions",
            {"messages": QUESTION, "chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs",
        ),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": [49152]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": "word " * 600}, "prompt"),
        ("completions", {"prompt": "a", "stop_token_ids": [2**70]}, "stop_token_ids"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_parameter(engine, route, body, param):
    status, answer = engine.http(f"/v1/{route}", body)
    error = json.loads(answer)["error"]
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert engine.metric("hotseat_worker_deaths_total") == 0


def test_an_api_key_guards_the_api_and_sigterm_lets_a_stream_finish(tiny_model, tmp_path):
    with engine_alone(tmp_path, tiny_model, "--device=cpu:64Mi", "--api-key=secret") as engine:
        with pytest.raises(openai.AuthenticationError):
            complete(engine)
        api, worker = engine.api.with_options(api_key="secret"), engine.worker
        stream = api.completions.create(
            model="m", prompt="a", stream=True, stream_options={"include_usage": True}, **LONG
        )
        engine.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 400
        assert engine.process.wait(30) == 0
        assert not worker.is_running()
