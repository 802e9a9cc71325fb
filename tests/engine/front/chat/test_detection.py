"""The engine tells from a template how its model calls tools and reasons, or that it cannot parse that."""

import pytest

from hotseat_shared.http.refusal import Refusal
from tests.engine.front.chat.agent import CALLS, Model, template, write_vocabulary_with

HI = [{"role": "user", "content": "hi"}]
OSLO = [("weather", {"city": "Oslo"})]
LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"


def showing(call):
    """A template that renders each tool call with the Jinja text `call`, in which `f` is its function."""
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + calls + "<end>{% endfor %}<assistant>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("mistral-style", '[TOOL_CALLS][{"name": "now", "arguments": {}}]', ("", "", [("now", {})])),
        ("no-system", CALLS["hermes"](OSLO), ("", "", OSLO)),
        ("qwen-coder-style", CALLS["xml"](OSLO), ("", "", OSLO)),
        ("qwen-coder-style", CALLS["hermes"](OSLO), ("", "", OSLO)),
        ("hermes-style", CALLS["xml"](OSLO), ("", "", OSLO)),
        (
            "gemma4-style",
            "<|tool_call>call:weather{days:2}<tool_call|>",
            ("", "", [("weather", {"days": 2})]),
        ),
        (
            "gemma4-style",
            "<|channel>thought\nA greeting.<channel|>Good day.",
            ("A greeting.", "Good day.", []),
        ),
        ("granite33-style", "<think>Hm.</think> <response>Yes.</response>", ("Hm.", "Yes.", [])),
    ],
)
def test_a_model_is_understood_without_a_flag(plain, name, text, expected):
    assert Model(plain, template(name)).ask(HI).answer(text).decoded == expected


@pytest.mark.parametrize("calls_as", ["granite", "llama", "mistral", "gemma"])
def test_a_template_that_shows_no_format_leaves_it_to_the_vocabulary(tmp_path, calls_as):
    opener = {"granite": "<|tool_call|>", "llama": "<|python_tag|>", "mistral": "[TOOL_CALLS]"}
    folder = write_vocabulary_with(tmp_path, [opener.get(calls_as, "<|tool_call>")])
    turn = Model(folder, template("no-system")).ask(HI)
    assert CALLS[calls_as]([("NAME", {"PARAMETER": "VALUE"})]) in turn.prompt
    assert turn.answer(CALLS[calls_as](OSLO)).decoded == ("", "", OSLO)


def test_a_flag_that_names_another_format_still_lets_the_templates_own_be_read(plain):
    turn = Model(plain, template("gemma4-style"), "hermes").ask(HI)
    assert [turn.answer(CALLS[each](OSLO)).decoded for each in ("gemma", "hermes")] == [("", "", OSLO)] * 2


FOREIGN = [
    ("<|tool_call_start|>{{ f | tojson }}", "lfm2"),
    (
        "<seed:tool_call><function={{ f.name }}><parameter=place>{{ f.arguments.place }}</parameter>",
        "seed_oss",
    ),
    ("[{{ f.name }}(place={{ f.arguments.place | tojson }})]", "pythonic"),
    ("<invoke>{{ f | tojson }}</invoke>", "one of its own, as in `<invoke>"),
]


@pytest.mark.parametrize(("call", "name"), FOREIGN)
def test_tools_are_refused_by_the_name_of_a_format_that_has_no_parser(plain, call, name):
    model = Model(plain, LISTING + showing(call))
    with pytest.raises(Refusal, match=name) as refused:
        model.ask(HI)
    assert (refused.value.status, refused.value.param) == (400, "tools")
    assert model.ask(HI, tool_choice="none").answer("Hello.").parts == ("", "Hello.", [])
    flagged = Model(plain, LISTING + showing(call), "hermes")
    assert flagged.ask(HI).answer(CALLS["hermes"](OSLO)).decoded == ("", "", OSLO)


@pytest.mark.parametrize(
    ("opener", "name"), [("<|tool_calls_section_begin|>", "kimi_k2"), ("<invoke>", "<invoke>")]
)
def test_a_model_that_was_told_of_another_format_and_writes_its_own_is_refused(plain, opener, name):
    turn = Model(plain, showing(opener + "{{ f | tojson }}")).ask(HI)
    assert turn.answer(CALLS["hermes"](OSLO)).decoded == ("", "", OSLO)
    with pytest.raises(Refusal, match=name):
        turn.answer(f"Sure. {opener}weather")


def test_reasoning_effort_turns_granites_thinking_on(plain):
    model = Model(plain, template("granite33-style"))
    bodies = [{}, {"reasoning_effort": "none"}, {"reasoning_effort": "low"}]
    bodies.append({"reasoning_effort": "low", "chat_template_kwargs": {"thinking": False}})
    assert ["<response>" in model.ask(HI, **body).prompt for body in bodies] == [False, False, True, False]


@pytest.mark.parametrize(
    ("end", "text"),
    [
        ("<|channel>thought\n", "Hm.<channel|>Yes."),
        ("<|channel>thought\n<channel|>", "<|channel>thought\nHm.<channel|>Yes."),
    ],
)
def test_gemmas_thought_is_found_whether_the_prompt_opens_or_closes_one(marked, end, text):
    turn = Model(marked, template("gemma4-style") + "{{ end }}").ask(HI, chat_template_kwargs={"end": end})
    assert turn.answer(text).parts == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(("end", "finish"), [("\n</parameter>\n", "tool_calls"), ("", "stop")])
def test_a_call_that_stops_early_counts_as_made_unless_that_is_inside_a_string(plain, end, finish):
    answer = (
        Model(plain, template("qwen-coder-style"))
        .ask(HI)
        .answer(f"<function=weather>\n<parameter=city>\nOslo{end}")
    )
    assert (answer.decoded, answer.finish) == (("", "", OSLO), finish)


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
    ],
)
@pytest.mark.parametrize("variable", ["thinking", "enable_thinking"])
def test_the_servers_variables_hold_unless_a_request_sets_its_own(plain, variable, body, thinks):
    model = Model(plain, template("granite33-style"), defaults={variable: True})
    assert ("<response>" in model.ask(HI, **body).prompt) == thinks


def test_the_line_break_with_which_glm_begins_is_not_content(plain):
    turn = Model(plain, template("glm-style")).ask(HI, reasoning_effort="none")
    assert turn.answer("\nYes.").parts == ("", "Yes.", [])


def test_phi_is_given_its_tools_in_its_own_field_and_may_call_in_either_of_its_formats(plain):
    turn = Model(plain, template("phi-style")).ask(HI)
    assert '<|tool|>[{"name": "weather", ' in turn.prompt
    assert [turn.answer(CALLS[each](OSLO)).decoded for each in ("phi", "functools")] == [("", "", OSLO)] * 2
    assert turn.answer("Use functools.cache.").parts == ("", "Use functools.cache.", [])


def test_a_template_that_shows_reasoning_only_as_a_part_gets_it_so(plain):
    part = "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}"
    parts = "{% for p in m.content %}" + part + "{% endfor %}"
    source = showing("").replace(
        "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    model, thought = Model(plain, source), {"type": "thinking", "thinking": "Hm."}
    for reply in (
        {"content": "Yes.", "reasoning": "Hm."},
        {"content": [thought, {"type": "text", "text": "Yes."}]},
    ):
        assert "[THINK]Hm.[/THINK]Yes." in model.ask([*HI, {"role": "assistant"} | reply, *HI]).prompt
