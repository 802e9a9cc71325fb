"""No field that would change an answer is ignored in silence."""

import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from hotseat_engine.front.apis.openai.other_fields import HARMLESS, UNSUPPORTED
from hotseat_engine.front.apis.openai.parser import parse_chat
from hotseat_engine.front.apis.openai.protocol import ChatRequest, CompletionRequest
from hotseat_engine.front.requests.validation import parse
from hotseat_shared.http.refusal import Refusal


def chat(**fields):
    return parse_chat(parse(ChatRequest, json.dumps({"messages": [{"role": "user"}]} | fields).encode()))


@pytest.mark.parametrize(
    ("ours", "clients"), [(ChatRequest, chat_create_params), (CompletionRequest, completion_create_params)]
)
def test_every_parameter_of_openais_client_has_been_judged(ours, clients):
    names = clients.CompletionCreateParamsStreaming.__annotations__.keys()
    assert {"model", "stream"} < names
    assert names - ours.model_fields.keys() - UNSUPPORTED.keys() - HARMLESS == set()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("moderation", {"model": "omni-moderation-latest", "policy": {"input": {"mode": "block"}}}),
        ("web_search_options", {}),
        ("ec_transfer_params", {"a": 1}),
        ("max_new_tokens", 5),
        ("format", "json"),
        ("options", {"num_ctx": 4096, "temperature": 0}),
        ("reasoning", {"max_tokens": 100}),
        ("thinking", {"type": "enabled", "budget_tokens": 1024}),
        ("stop_sequences", ["a"]),
        ("response_format", {"type": "json_object", "json_schema": {"schema": {"required": ["a"]}}}),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(name, value):
    with pytest.raises(Refusal) as refused:
        chat(**{name: value})
    assert (refused.value.status, refused.value.param) == (400, name)


@pytest.mark.parametrize("salt", [7, "s" * 1025, "\ud800"], ids=["number", "long", "no text"])
def test_a_salt_that_is_not_a_short_text_is_refused(salt):
    with pytest.raises(Refusal) as refused:
        chat(cache_salt=salt)
    assert refused.value.status == 400


def test_a_field_that_changes_nothing_passes_without_a_word(caplog):
    assert (
        chat(moderation=None, thinking_token_budget=-1, user="u", store=True, priority=1, top_a=0) == chat()
    )
    assert not caplog.records


def test_an_unknown_field_passes_and_the_log_names_it_once(caplog, monkeypatch):
    monkeypatch.setattr("hotseat_engine.front.apis.openai.other_fields._logged", set())
    assert chat(temprature=0) == chat(temprature=1) == chat()
    assert caplog.text.count("'temprature'") == 1


def test_a_field_that_repeats_an_honoured_one_passes():
    ours = {"max_tokens": 8, "stop": "a", "temperature": 0}
    options = {"num_ctx": 4096, "num_predict": 9, "temperature": 0}
    assert chat(
        **ours, max_new_tokens=8, stop_sequences=["a"], options=options, format="", reasoning={}
    ) == chat(**ours)
    with pytest.raises(Refusal, match="use max_tokens"):
        chat(**ours, max_new_tokens=7)


@pytest.mark.parametrize(
    ("fields", "on"),
    [
        ({"enable_thinking": False}, False),
        ({"reasoning": {"effort": "low", "exclude": False}}, True),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"think": True, "reasoning_effort": "none"}, False),
    ],
)
def test_other_servers_switches_for_reasoning_are_honoured(fields, on):
    assert chat(**fields).prompt.template_kwargs["enable_thinking"] is on
