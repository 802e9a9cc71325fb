"""The OpenAI API of an engine run alone, with a real model in float32 and the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel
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


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(SMOL_135M, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def story(engine):
    return text(engine)


def chat(engine, **settings):
    return engine.api.chat.completions.create(
        **{"model": "m", "messages": QUESTION, "temperature": 0} | settings
    )


def complete(engine, prompt="Once upon a time", **settings):
    return engine.api.completions.create(**{"model": "m", "prompt": prompt, "temperature": 0} | settings)


def text(engine, *prompt, **settings):
    return complete(engine, *prompt, **settings).choices[0].text


def test_a_chat_gets_what_transformers_makes_of_the_models_template(engine, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    expected = reference.generate(**prompt, max_new_tokens=24, do_sample=False)[0, length:]
    answer = chat(engine, max_completion_tokens=24)
    assert answer.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert answer.choices[0].finish_reason == ("stop" if expected[-1] == tokenizer.eos_token_id else "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(expected))


def test_a_stream_has_the_same_text_and_usage(engine, story):
    whole = chat(engine, max_tokens=12)
    *chunks, last = chat(engine, max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert "".join(chunk.choices[0].text for chunk in complete(engine, stream=True)) == story


def test_a_prompt_may_be_token_ids_and_content_may_be_parts(engine, tokenizer):
    assert text(engine, tokenizer.encode("Once upon a time"), max_tokens=4) == text(engine, max_tokens=4)
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert chat(engine, messages=parts, max_tokens=4).choices == chat(engine, max_tokens=4).choices


def test_log_probabilities_of_prompt_and_answer_are_those_of_transformers(engine, tokenizer, reference):
    # Longer than a prefill chunk, and in the prefix cache already.
    prompt = tokenizer.encode("The quick brown fox jumps over the lazy dog in the café. " * 5)
    made = tokenizer.encode(text(engine, prompt, max_tokens=3))
    choice = complete(engine, prompt, max_tokens=3, echo=True, logprobs=2).choices[0]
    tokens, scores = torch.tensor(prompt + made), choice.logprobs
    expected = reference(tokens[None]).logits[0, :-1].log_softmax(dim=1)
    assert scores.token_logprobs[0] is None is scores.top_logprobs[0]
    assert scores.token_logprobs[1:] == pytest.approx(
        expected.gather(1, tokens[1:, None])[:, 0].tolist(), abs=1e-3
    )
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=1e-3
    )
    assert choice.text == "".join(scores.tokens) == tokenizer.decode(tokens)
    assert all(
        choice.text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True)
    )
    only_echo = complete(engine, prompt, max_tokens=0, echo=True, logprobs=0)
    assert (len(only_echo.choices[0].logprobs.tokens), only_echo.usage.completion_tokens) == (len(prompt), 0)

    whole = chat(engine, max_tokens=3, logprobs=True, top_logprobs=3).choices[0]
    chunks = chat(engine, max_tokens=3, logprobs=True, top_logprobs=3, stream=True)
    streamed = [
        each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content
    ]
    assert [each.token for each in streamed] == [
        each.top_logprobs[0].token for each in whole.logprobs.content
    ]
    assert b"".join(bytes(each.bytes) for each in streamed).decode() == whole.message.content
    assert [len(each.top_logprobs) for each in streamed] == [3] * 3


def test_penalties_and_bias_change_the_logits_as_they_are_defined(engine, tokenizer, reference):
    prompt, the = tokenizer.encode("a a a a the the the"), tokenizer.encode(" the")[0]
    tokens = list(prompt)
    for _ in range(8):
        logits, made = reference(torch.tensor([tokens])).logits[0, -1], tokens[len(prompt) :]
        logits[the] += 6
        for token in set(tokens):
            logits[token] = logits[token] / 1.1 if logits[token] > 0 else logits[token] * 1.1
            logits[token] -= 1.9 * made.count(token) + 0.7 * (token in made)
        tokens.append(int(logits.argmax()))
    biased = {"max_tokens": 8, "logit_bias": {the: 6}, "extra_body": {"repetition_penalty": 1.1}}
    steered = text(engine, prompt, frequency_penalty=1.9, presence_penalty=0.7, **biased)
    assert steered == tokenizer.decode(tokens[len(prompt) :]) != text(engine, prompt, **biased)


def test_a_chat_can_be_parsed_into_a_class_and_continued(engine):
    class Capital(BaseModel):
        big: bool
        country: Literal["France", "Peru"]

    parsed = engine.api.chat.completions.parse(
        model="m", messages=QUESTION, response_format=Capital, temperature=0
    )
    assert parsed.choices[0].message.parsed.country == "France"
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    continued = chat(
        engine, messages=begun, max_tokens=1, extra_body={"continue_final_message": True, "echo": True}
    )
    assert continued.choices[0].message.content == "The capital of France is Paris"


def test_tokens_and_text_convert_as_the_model_has_it(engine, tokenizer):
    def post(route, **body):
        return json.loads(engine.http(route, body)[1])

    counted = post("/tokenize", messages=QUESTION)
    assert (counted["count"], counted["max_model_len"]) == (
        chat(engine, max_tokens=1).usage.prompt_tokens,
        512,
    )
    tokenized = post("/tokenize", prompt="héllo " * 600, return_token_strs=True)
    assert tokenized["token_strs"] == tokenizer.tokenize("héllo " * 600)
    assert post("/detokenize", tokens=tokenized["tokens"]) == {"prompt": "héllo " * 600}


def test_a_stop_string_ends_the_text_before_it(engine, story):
    stop = story[9:20]
    choice = complete(engine, stop=["never", stop]).choices[0]
    assert (choice.text, choice.finish_reason) == (story[:9], "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(engine, stop=stop, stream=True)) == story[:9]


def test_a_repeated_prompt_comes_from_the_prefix_cache(engine):
    prompt, hits = list(range(1000, 1070)), engine.metric("vllm:prefix_cache_hits_total")
    first, second = complete(engine, prompt, max_tokens=4), complete(engine, prompt, max_tokens=4)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 64]
    assert first.choices == second.choices
    assert engine.metric("vllm:prefix_cache_hits_total") == hits + 64


def test_only_requests_with_the_same_salt_share_a_prefix(engine):
    def cached(salt):
        answer = complete(engine, list(range(2000, 2020)), max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("ä", None, "b", "ä", "")] == [0, 0, 0, 16, 16]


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


def test_sleep_returns_the_memory_and_a_request_is_held_until_the_wake(engine, story):
    awake = anonymous_memory(engine.worker)
    assert engine.http("/sleep?level=1", b"")[0] == 200
    assert json.loads(engine.http("/is_sleeping")[1]) == {"is_sleeping": True}
    assert awake - anonymous_memory(engine.worker) > 135e6 * 4 * 0.98
    assert engine.http("/health")[0] == 200
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(text, engine)
        wait_for(lambda: engine.metric("vllm:num_requests_waiting") == 1)
        assert engine.http("/wake_up", b"")[0] == 200
        assert held.result() == story


def test_the_model_is_listed_and_an_unknown_one_is_told_of_it(engine):
    assert [(model.id, model.max_model_len) for model in engine.api.models.list()] == [("m", 512)]
    with pytest.raises(openai.NotFoundError, match="this server has: m"):
        chat(engine, model="other")
