"""Whatever a client sends back is fitted to what the template accepts."""

import json

import pytest

from hotseat_shared.http.refusal import Refusal
from tests.engine.front.chat.agent import TEMPLATES, TOOLS, Model, template

NAMES = sorted(file.stem for file in TEMPLATES.iterdir())
ASK = {"role": "user", "content": "Asked"}


def says(role, content):
    return {"role": role, "content": content}


def calling(*ids, arguments="{}"):
    calls = [{"id": each, "function": {"name": "now", "arguments": arguments}} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(call_id, content="Result"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.fixture(scope="module")
def models(plain):
    return {name: Model(plain, template(name)) for name in NAMES}


@pytest.mark.parametrize("call_id", ["call_" + "a" * 24, "toolu_01", "abcDEF123", "é-é-é-é-é", "", None])
def test_mistrals_template_takes_an_id_whoever_made_it(models, call_id):
    prompt = models["mistral-style"].ask([ASK, calling(call_id), result(call_id)]).prompt
    shown = prompt.partition("[TOOL_RESULTS]")[2][:9]
    assert f'"id": "{shown}"}}]<|im_end|>[TOOL_RESULTS]{shown}: Result' in prompt
    assert (shown == call_id) == (call_id == "abcDEF123")


def test_a_template_with_no_tool_role_gets_the_results_from_the_user_in_the_order_of_the_calls(models):
    prompt = models["gemma3-style"].ask([ASK, calling("a", "b"), result("b", "2"), result("a", "1")]).prompt
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert prompt.endswith(
        f"</tool_call><|im_end|>\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_template_that_refuses_a_system_message_is_told_of_the_tools_by_the_user(models):
    prompt = models["no-system"].ask([says("system", "Be brief."), ASK]).prompt
    assert prompt.startswith("<user>Be brief.\n\nYou can call these functions:")
    assert prompt.endswith("</tool_call>\n\nAsked<end>\n<assistant>")


def test_a_template_that_takes_one_call_a_message_gets_each_with_its_result(models):
    prompt = models["llama-style"].ask([ASK, calling("a", "b"), result("a", "1"), result("b", "2")]).prompt
    call = '<assistant>{"name": "now", "parameters": {}}<end>\n'
    assert prompt.endswith(f"{call}<tool>1<end>\n{call}<tool>2<end>\n<assistant>")


BROKEN = [
    '{"zone": "Eur',
    "",
    " ",
    "null",
    None,
    "[1]",
    "7",
    7,
    [1],
    "zone",
    '{"a": NaN}',
    '{"a": "\\ud800"}',
]
BROKEN += ['{"a":' * depth + "1" + "}" * depth for depth in (190, 900, 5000)]


@pytest.mark.parametrize("name", NAMES)
def test_a_calls_broken_arguments_never_end_a_conversation(models, name):
    for arguments in BROKEN:
        assert "Result" in models[name].ask([ASK, calling("a", arguments=arguments), result("a")]).prompt


def test_arguments_that_were_cut_off_are_shown_as_far_as_they_go(models):
    turn = models["qwen-coder-style"].ask([ASK, calling("a", arguments='{"zone": "Eur'), result("a")])
    assert "<parameter=zone>\nEur\n</parameter>" in turn.prompt


ODD_HISTORIES = [
    [says("system", "One")],
    [says("system", "One"), says("developer", "Two"), ASK, says("system", "Three"), says("user", "Four")],
    [says("assistant", "One"), ASK, says("user", "Two")],
    [ASK, says("assistant", None), says("user", "One")],
    [ASK, says("assistant", "One"), says("assistant", "Two"), says("user", "Three")],
    [ASK, calling("a", "b"), result("b"), says("user", "One")],
    [ASK, calling("a"), calling("b"), result("a", "One"), result("b", "Two"), result("b", "Three")],
    [result("lost"), ASK],
    [says("system", "One"), ASK, says("assistant", "Two"), result("lost")],
]


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
@pytest.mark.parametrize("name", NAMES)
def test_every_message_of_an_odd_history_reaches_the_model(models, name, tool_choice):
    for messages in ODD_HISTORIES:
        prompt = models[name].ask(messages, tool_choice=tool_choice).prompt
        assert [each for each in messages if (each["content"] or "") not in prompt] == []


def test_a_history_that_the_template_accepts_keeps_its_prompt(models):
    call = {"id": "a", "type": "function", "function": {"name": "now", "arguments": {"a": [1.5, None]}}}
    messages = [
        says("system", "S"),
        ASK,
        ASK,
        says("assistant", "A") | {"tool_calls": [call]},
        result("a"),
        ASK,
    ]
    model = models["hermes-style"]
    expected = model.tokenizer.render(messages, {"tools": TOOLS, "add_generation_prompt": True})
    assert model.ask(messages).prompt == expected


def test_a_template_that_fails_on_a_schema_gets_the_tools_as_text(plain):
    listing = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    listing += "{{ t.function.parameters.type.upper() }}{% endfor %}"
    model = Model(plain, listing + template("no-system"))
    # The first tool lacks only a description, which it is given.
    assert model.ask([ASK], tools=TOOLS[:1]).prompt.startswith("weatherOBJECT<user>Asked")
    assert json.dumps(TOOLS[0]["function"]) in model.ask([ASK]).prompt


def test_a_template_that_needs_a_variable_says_so_and_gets_the_messages_as_they_are(plain):
    model = Model(plain, "{{ name or raise_exception('give a name') }}" + template("hermes-style"))
    with pytest.raises(Refusal, match="give a name"):
        model.ask([ASK])
    prompt = model.ask([ASK, ASK], tools=[], chat_template_kwargs={"name": "N"}).prompt
    assert prompt == "N<user>Asked<end>\n<user>Asked<end>\n<assistant>"


# The first refuses two users in a row, and the second shows only its last system message, at the start.
IN_TURNS = """{% for m in messages %}
{% if m.role == 'user' and loop.previtem and loop.previtem.role == 'user' %}
{{ raise_exception('take turns') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"""
HOISTING = """{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}
{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"""


@pytest.mark.parametrize("source", [IN_TURNS, HOISTING], ids=["in turns", "hoisting"])
def test_a_system_message_stays_where_it_is_unless_the_template_would_drop_it(plain, source):
    model, system = Model(plain, source), says("system", "One")
    for messages in [system], [ASK, system], [ASK, says("assistant", "A"), system, ASK]:
        assert model.ask(messages, tools=[]).prompt == model.tokenizer.render(messages, {})
    assert "One" in model.ask([system, ASK, says("system", "Two")], tools=[]).prompt
