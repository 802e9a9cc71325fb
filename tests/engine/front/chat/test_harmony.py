"""Harmony: what a reply's messages become, what a grammar allows, and what the template is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.front.inputs.grammars import grammar_of
from hotseat_engine.front.outputs.parsers.harmony import HarmonyReply
from hotseat_engine.front.requests.request import Function, ToolUse
from hotseat_engine.ipc.vocabulary import compiled
from tests.engine.front.chat.agent import CALLS, NEXT_MESSAGE, THOUGHTS, TOOLS, Model, reply_of, template
from tests.engine.front.chat.loops import parts_of
from tests.engine.front.chat.test_call_grammars import GOOD, HI, WRONG, Held, tool

THOUGHT, FINAL = THOUGHTS["harmony"].format("Hm.", ""), "<|channel|>final<|message|>"
NOW = ("", "", [("now", "{}")])


@pytest.fixture(scope="module")
def model(marked):
    return Model(marked, template("harmony-style"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{THOUGHT}{FINAL}Yes.<|return|>", ("Hm.\nHm.", "Yes.", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=functions.now code<|message|>{}<|call|>", NOW),
        ("<|channel|>commentary to=functions.now<|channel|>commentary<|message|> {} ", NOW),
        ("<|channel|>commentary to=now<|constrain|>json<|message|>", NOW),
        ("<|channel|>commentary to=functions.now json{}", NOW),
        ("<|channel|>commentary to=functions.now{}", NOW),
        ("<|channel|>analysis code to=functions.now<|message|>{}", NOW),
        ("<|channel|>commentary? to=functions.now<|message|>{}", NOW),
        ("<|channel|> to=functions.now<|message|>{}", NOW),
        ("<|channel|>commentary <|constrain|> to=functions.now<|message|>{}", NOW),
        ("<|channel|>commentary to=functions.other<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        ("<|channel|>final Yes.", ("", "Yes.", [])),
        (" to be plain", ("", " to be plain", [])),
    ],
)
def test_each_message_goes_where_its_header_says(model, text, expected):
    assert model.ask(HI).answer(text).parts == expected


SCRAPS = [*HarmonyReply.markers, "assistant", " to=", "functions.f", "analysis", "final", *'{}" <|a']


@given(st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=12), st.booleans(), st.booleans())
def test_the_parts_of_any_text_do_not_depend_on_how_it_is_cut(scraps, continues, stopped):
    def read(pieces):
        parser = HarmonyReply(ToolUse([Function("f")], False, False), continues).parser()
        events = [event for piece in pieces[:-1] for event in parser.push(piece, last=False)]
        return parts_of([*events, *parser.push(pieces[-1], last=True, stopped=stopped)])

    text = "".join(scraps)
    assert read([text]) == read(list(text))


def test_a_call_and_a_return_end_the_reply_and_the_end_of_a_message_does_not(model):
    assert set(map(model.tokenizer.name_of, model.format.end_tokens)) == {"<end>", "<|call|>", "<|return|>"}


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "none"}, "low"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low"),
    ],
)
def test_the_prompt_has_the_nearest_effort_that_the_model_knows(model, body, effort):
    assert f"Effort: {effort} " in model.ask(HI, **body).prompt


def test_reasoning_and_a_preamble_go_back_as_the_model_wrote_them(model):
    text = THOUGHT + reply_of("One moment.", [GOOD], "harmony, recipient first")
    turn = model.ask(HI)
    assert model.ask([*HI, *turn.answer(text).sent_back()]).prompt.startswith(f"{turn.prompt}{text}<|call|>")


def test_a_default_that_is_no_string_is_shown_by_the_template(model):
    tools = [tool("f", {"properties": {"a": {"enum": [1, 2], "default": 2}}})]
    assert " f: =2<|end|>" in model.ask(HI, tools=tools).prompt


def test_a_continued_answer_is_content_from_its_first_token(model):
    turn = model.ask([*HI, {"role": "assistant", "content": "Set"}], continue_final_message=True)
    assert turn.answer(" to=3").parts == ("", " to=3", [])


@pytest.fixture(params=["plain", "marked"])
def held(request):
    return Held(request.getfixturevalue(request.param), "harmony", "openai")


@pytest.mark.parametrize("calls_as", ["harmony", "harmony, recipient first"])
def test_a_required_call_is_held_to_its_schema(held, calls_as):
    write = CALLS[calls_as]
    assert not held.ask(tool_choice="required")
    assert all(map(held.allows, [write([GOOD]), THOUGHT + write([GOOD]), write([("now", {})])]))
    assert not any(map(held.allows, ["Hi", f"{FINAL}Hi", THOUGHT, *(write([call]) for call in WRONG)]))
    assert not held.ask(tool_choice={"type": "function", "function": {"name": "now"}})
    assert [held.allows(write([call])) for call in (GOOD, ("now", {}))] == [False, True]


def test_a_strict_function_is_held_where_an_answer_or_a_preamble_may_come(held):
    assert not held.ask(tools=[tool(**TOOLS[0]["function"], strict=True)])
    assert all(map(held.allows, [f"{FINAL}Hi", THOUGHT + reply_of("One moment.", [GOOD], "harmony")]))
    wrong = held.write(WRONG[:1])
    assert not any(map(held.allows, [wrong, f"{FINAL}Hi{NEXT_MESSAGE}{wrong}", f"{FINAL}Hi{wrong}"]))


def test_structured_output_holds_the_final_message_alone(held):
    schema = {"type": "array", "items": {"type": "integer"}}
    turn = held.turn = held.model.ask(HI, tools=[], guided_json=schema)
    grammar = grammar_of(turn.request.structured_output, None, turn.reply_format, turn.tokenizer.marker_id)
    held.matcher = compiled(held.vocabulary, grammar.encoded.decode())
    assert all(map(held.allows, [f"{THOUGHT}{FINAL}[1]", "<|channel|>final <|constrain|>json<|message|>[1]"]))
    assert not any(map(held.allows, ["[1]", f"{FINAL}[true]", THOUGHT]))
