"""Parameters, grammars and bad requests, on a tiny model whose tokens are bytes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.models import TEMPLATE, write_tiny_model
from tests.processes import engine_alone

HI = [{"role": "user", "content": "hi"}]
END = 256
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}},
}
THINKING = (
    "{% if think %}<think>{% endif %}{# </think> #}{% if probe %}{{ probe.__class__.__mro__ }}{% endif %}"
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    model = write_tiny_model(
        folder / "m", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    (model / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (model / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "max_new_tokens": 12, "do_sample": True})
    )
    flags = [
        "--device=cpu:64Mi",
        "--max-model-len=512",
        "--enable-sleep-mode",
        f"--chat-template={TEMPLATE}{THINKING}",
    ]
    with engine_alone(folder, model, *flags) as engine:
        yield engine
    assert not (folder / "ran").exists(), "the model's own code has run"


def complete(engine, prompt="a", **body):
    known = {name: body.pop(name) for name in ("stream", "stream_options") if name in body}
    return engine.api.completions.create(model="m", prompt=prompt, extra_body=body, **known)


def chat(engine, **body):
    return engine.api.chat.completions.create(model="m", messages=HI, extra_body=body).choices[0]


def texts(answer):
    return [choice.text for choice in answer.choices]


def test_the_models_own_defaults_hold_until_a_request_sets_others_and_null_sets_nothing(engine):
    nulls = dict.fromkeys(
        ["temperature", "top_k", "n", "stop", "logit_bias", "tools", "tool_choice", "max_tokens", "user"]
    )
    plain = chat(engine, ignore_eos=True, logprobs=True)
    assert len(plain.logprobs.content) == 12
    assert (
        plain.message
        == chat(engine, ignore_eos=True, **nulls).message
        != chat(engine, top_k=-1, seed=1).message
    )


def test_each_prompt_gets_n_choices_and_a_stream_has_the_same(engine):
    body = {"n": 2, "seed": 5, "top_k": -1, "ignore_eos": True, "max_tokens": 9}
    whole = complete(engine, ["a", "bc"], **body)
    assert texts(whole) == texts(complete(engine, "a", **body)) + texts(complete(engine, [[65, 66]], **body))
    assert (len(set(texts(whole))), whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 3, 36)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(engine, ["a", "bc"], stream=True, stream_options=options, **body)
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(each.text for each in choices if each.index == at) for at in range(4)] == texts(whole)
    assert sorted(each.index for each in choices if each.finish_reason) == [0, 1, 2, 3]
    assert (chunks[0].usage.prompt_tokens, last.usage.total_tokens) == (3, 39)


def test_min_tokens_holds_back_end_tokens_and_stop_strings(engine):
    ended = complete(engine, logit_bias={END: 100, 64: 50}, min_tokens=5)
    assert (texts(ended), ended.choices[0].finish_reason) == (["aaaaa"], "stop")
    stopped = complete(
        engine, logit_bias={64: 50}, min_tokens=5, stop="aa", include_stop_str_in_output=True
    ).choices[0]
    assert (stopped.text, stopped.stop_reason) == ("aaaaaa", "aa")
    assert complete(engine, logit_bias={64: 50}, stop_token_ids=[64]).choices[0].stop_reason == 64
    shown = {"logit_bias": {END: 100}, "ignore_eos": True, "max_tokens": 2}
    assert texts(complete(engine, **shown)) + texts(complete(engine, skip_special_tokens=False, **shown)) == [
        "",
        "<end><end>",
    ]


SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "required": ["a"],
    "additionalProperties": False,
}
SCHEMA["$defs"] = {"a": {"enum": ["é", 7]}}
FORMS = [
    (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
        r'\{"a": ("é"|7)\}',
    ),
    ({"guided_json": json.dumps(SCHEMA)}, r'\{"a": ("é"|7)\}'),
    ({"response_format": {"type": "json_object"}, "logit_bias": {92: 100}}, r"\{\}"),
    (
        {"structured_outputs": {"regex": r"[a-c]{3}/[0-9]你"}, "min_tokens": 20, "ignore_eos": True},
        r"[a-c]{3}/[0-9]你",
    ),
    ({"structured_outputs": {"choice": ["yes", 'n"o', "🙂"]}}, 'yes|n"o|🙂'),
    ({"structured_outputs": {"grammar": 'root ::= "(" item ")"\nitem ::= [0-9] | "x"'}}, r"\([0-9x]\)"),
    ({"guided_choice": ["a<end>b"]}, "a<end>b"),
    ({"guided_grammar": 'start: "<" WORD ">"\nWORD: /[a-z]{2}/'}, "<[a-z]{2}>"),
]


def test_every_kind_of_grammar_holds_in_one_batch_and_across_a_sleep(engine):
    def ask(form):
        return complete(engine, max_tokens=40, top_k=-1, n=3, **form[0]).choices

    assert engine.http("/sleep", b"")[0] == 200
    with ThreadPoolExecutor(len(FORMS)) as pool:
        answers = pool.map(ask, FORMS)
        engine.wait_until(lambda: engine.metric("vllm:num_requests_waiting") == 3 * len(FORMS))
        assert engine.http("/wake_up", b"")[0] == 200
        for (_, pattern), choices in zip(FORMS, answers, strict=True):
            assert [(bool(re.fullmatch(pattern, each.text)), each.finish_reason) for each in choices] == [
                (True, "stop")
            ] * 3
    assert engine.metric("hotseat_gpu_wait_seconds_count") == 3 * len(FORMS)
    assert engine.metric("hotseat_swaps_total") == 3
    assert engine.metric("vllm:request_queue_time_seconds_count") == engine.metric(
        "vllm:request_success_total"
    )


def test_a_grammar_that_never_compiles_stalls_no_other_request(engine):
    assert texts(complete(engine, guided_choice=["known"])) == ["known"]
    (checker,) = (each for each in engine.descendants() if each.name() == "hotseat-grammar")
    checker.suspend()
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(complete, engine, guided_choice=["new"])
        assert texts(complete(engine, guided_choice=["known"])) == ["known"]
        assert not stuck.done()
        checker.resume()
        assert texts(stuck.result()) == ["new"]
    checker.kill()
    engine.wait_until(lambda: checker.status() == psutil.STATUS_ZOMBIE)
    assert texts(complete(engine, guided_choice=["after"])) == ["after"]


def test_a_grammar_whose_masks_would_hold_up_every_step_is_ended(engine):
    ambiguous = "start: s\ns: s s s s | s s s | s s | /[a-z]/"
    with pytest.raises(openai.BadRequestError, match="too complex"):
        complete(engine, guided_grammar=ambiguous, min_tokens=500, max_tokens=500)


def test_reasoning_comes_apart_and_a_grammar_waits_for_its_end(engine):
    thinking = {"chat_template_kwargs": {"think": True}, "logit_bias": {64: 100}, "max_tokens": 4}
    message = chat(engine, guided_choice=["yes"], **thinking).message
    assert (message.content, message.reasoning, message.reasoning_content) == (None, "aaaa", "aaaa")
    assert "reasoning" not in chat(engine, include_reasoning=False, **thinking).message.model_extra


def test_a_template_without_tools_is_told_of_them_and_of_earlier_calls(engine):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"on":true}'}}
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
    ]
    tokens = json.loads(engine.http("/tokenize", {"messages": messages, "tools": [TOOL]})[1])["tokens"]
    prompt = json.loads(engine.http("/detokenize", {"tokens": tokens})[1])["prompt"]
    assert json.dumps(TOOL["function"]) in prompt
    assert (
        'assistant: <tool_call>\n{"name": "f", "arguments": {"on": true}}\n</tool_call>\ntool: ok' in prompt
    )


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


BAD_CHATS = [
    (b"{broken", None),
    (b"[]", None),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', None),
    (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', "temperature"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
        "messages",
    ),
    ({"messages": [{"role": "user", "content": "a" * 600}]}, "messages"),
    *(
        ({name: value}, name)
        for name, value in [
            ("temperature", "hot"),
            ("top_p", 1.5),
            ("min_p", -1),
            ("max_tokens", 0),
            ("max_tokens", 10**30),
            ("max_completion_tokens", 999),
            ("min_tokens", 999),
            ("n", 0),
            ("best_of", 2),
            ("seed", 1.5),
            ("stop", [1]),
            ("top_logprobs", 2),
            ("presence_penalty", 3),
            ("repetition_penalty", 0),
            ("logit_bias", {"257": 1}),
            ("logit_bias", {"-1": 1}),
            ("logit_bias", {"a": 1}),
            ("logit_bias", {"1": 101}),
            ("stop_token_ids", [2**70]),
            ("bad_words", ["a"]),
            ("prompt_logprobs", 0),
            ("functions", [{}]),
            ("documents", [{"text": "a"}]),
            ("chat_template", "x"),
            ("chat_template_kwargs", {"chat_template": "x"}),
            ("tool_choice", "required"),
            ("tool_choice", {"type": "function", "function": {"name": "f"}}),
            ("tool_choice", "sometimes"),
            ("tools", [TOOL, TOOL]),
            ("tools", [{"type": "custom"}]),
            ("response_format", {"type": "xml"}),
            ("response_format", {"type": "json_schema"}),
            ("guided_json", "{"),
            ("guided_json", {"type": "colour"}),
            ("guided_json", {"$ref": "#/nowhere"}),
            ("guided_json", {"type": "array", "uniqueItems": True}),
            ("guided_json", nested(150)),
            ("guided_regex", "("),
            ("guided_regex", r"[^\s\S]"),
            ("guided_choice", []),
            ("guided_grammar", "root ::= missing"),
            ("guided_grammar", "root ::= " + "(" * 9000),
            ("structured_outputs", {"regex": "a", "choice": ["a"]}),
            ("structured_outputs", {"structural_tag": "x"}),
            ("thinking_token_budget", 0),
            ("response_format", {"type": "json_schema", "json_schema": {"type": "object"}}),
            ("messages", [{"role": "assistant", "function_call": {"name": "f"}}]),
            ("guided_json", '{"a":' * 962 + "1" + "}" * 962),
            ("hotseat_resume", {"origin": 1}),
        ]
    ),
    (
        {"tools": [{"function": {"name": "f", "parameters": {"required": 1}}}], "tool_choice": "required"},
        "tools",
    ),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    # The sandbox keeps a template from Python's insides.
    ({"chat_template_kwargs": {"probe": "a"}}, "messages"),
]
BAD_PROMPTS = [
    [True] * 200_000,
    "",
    [],
    [[]],
    [257],
    [-1],
    [[1], [2**70]],
    ["a", 1],
    [1.5],
    "a" * 600,
    ["a"] * 1025,
]


def test_a_bad_request_gets_a_400_that_names_the_parameter_and_reaches_no_worker(engine):
    cases = [
        ("/v1/chat/completions", body if isinstance(body, bytes) else {"messages": HI} | body, param)
        for body, param in BAD_CHATS
    ]
    cases += [("/v1/completions", {"prompt": prompt}, "prompt") for prompt in BAD_PROMPTS]
    cases += [("/tokenize", {}, "prompt"), ("/detokenize", {"tokens": [257]}, "tokens")]
    computed = engine.metric("hotseat_computed_tokens_total")
    for route, body, param in cases:
        status, answer = engine.http(route, body)
        assert status == 400, str(body)[:200]
        error = json.loads(answer)["error"]
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), (
            str(body)[:200],
            error,
        )
    assert engine.metric("hotseat_computed_tokens_total") == computed
    assert engine.metric("hotseat_worker_deaths_total") == 0


def test_the_spec_describes_the_bodies_and_a_model_can_be_looked_up(engine):
    spec = engine.http("/openapi.json")[1]
    schemas = json.loads(spec)["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', spec)) == set(schemas)
    assert {"messages", "tools", "min_p"} <= set(schemas["ChatRequest"]["properties"])
    assert engine.api.models.retrieve("m").max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        engine.api.models.retrieve("org/other")
