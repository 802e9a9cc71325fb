import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat_engine.front.outputs.events import ToolCall
from hotseat_engine.front.outputs.parsers.formats import CALL_FORMATS, DETECTED_REASONING
from hotseat_engine.front.outputs.parsers.reasoning import THINK
from hotseat_engine.front.outputs.parsers.reply import MarkedReply
from hotseat_engine.front.requests.request import Function, ToolUse
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.chat.loops import parts_of

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "l": {"type": "array", "items": {"$ref": "#/$defs/n"}},
    "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "e": {"enum": ["1", "2"]},
    "cycle": {"$ref": "#/properties/cycle"},
    "junk": {"type": [{}], "anyOf": 3, "$ref": 4},
}
FUNCTION = Function("f", parameters={"properties": PROPERTIES, "$defs": {"n": {"type": "number"}}})
Q = '<|"|>'
F = '{"name": "f", "arguments": {"a": "}\\"{"}}'
ARGUMENTS = '{"a": "}\\"{"}'
# A format, what the model writes, and its reasoning, content and calls.
CASES = [
    ("hermes", "Plain  text < \n", ("", "Plain  text < \n", [])),
    (
        "hermes",
        f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{F}\n</tool_call>",
        ("", "Sure.", [("f", ARGUMENTS)] * 2),
    ),
    (
        "hermes",
        f"\n<think>\nHm <b>.\n</think>\n\n<tool_call>[{F}]</tool_call>",
        ("Hm <b>.", "", [("f", ARGUMENTS)]),
    ),
    (
        "hermes",
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done.',
        ("", "Done.", [("f", '{"a": 1}')]),
    ),
    ("hermes", '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
    (
        "hermes",
        '<tool_call>{"name": "other", "arguments": {}}',
        ("", '<tool_call>{"name": "other", "arguments": {}}', []),
    ),
    ("hermes", "<tool_call> is a tag, <think> too", ("", "<tool_call> is a tag, <think> too", [])),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1', ("", "", [("f", '{"a": [1')])),
    ("hermes", "Use the <tool_call> tag", ("", "Use the <tool_call> tag", [])),
    ("granite", f"<|tool_call|>[{F}]\n[1] is it", ("", "[1] is it", [("f", ARGUMENTS)])),
    ("hermes", "<think>cut short", ("cut short", "", [])),
    ("granite", f"<|tool_call|>[{F}, {F}]", ("", "", [("f", ARGUMENTS)] * 2)),
    ("mistral", f"[TOOL_CALLS] [{F}]", ("", "", [("f", ARGUMENTS)])),
    (
        "llama3_json",
        '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f", "parameters": {}}',
        ("", "", [("f", "{}")] * 2),
    ),
    (
        "llama3_json",
        ' {"type": "function", "name": "f", "parameters": {"a": 1}}',
        ("", "", [("f", '{"a": 1}')]),
    ),
    ("llama3_json", '{"name": "Ada", "age": 36} and so on', ("", '{"name": "Ada", "age": 36} and so on', [])),
    ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}]', ("", "", [("f", "{}")])),
    (
        "mistral",
        f"Ok.[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]f{ARGUMENTS}",
        ("", "Ok.", [("f", ARGUMENTS)] * 2),
    ),
    ("mistral", "[THINK]Hm[/THINK][TOOL_CALLS]f[CALL_ID]abc[ARGS] {}", ("Hm", "", [("f", "{}")])),
    ("mistral", "[TOOL_CALLS]fun[ARGS]{}", ("", "[TOOL_CALLS]fun[ARGS]{}", [])),
    ("qwen3_xml", "Ok.\n<function=f>\n</function>\n</tool_call>", ("", "Ok.", [("f", "{}")])),
    ("qwen3_xml", '<function=f>{"a": 1}</function>', ("", "", [("f", '{"a": 1}')])),
    ("qwen3_xml", "<tool_call>\n<function=f>\n<parameter=s>\nEur", ("", "", [("f", '{"s": "Eur')])),
    ("qwen3_xml", "A <function=g> tag", ("", "A <function=g> tag", [])),
    ("gemma4", "<|tool_call>call:f{}<tool_call|><|tool_response>", ("", "", [("f", "{}")])),
    ("gemma4", "<|tool_call>call:f{s:" + Q + "Eur", ("", "", [("f", '{"s": "Eur')])),
    ("gemma4", "<|tool_call>call:g{}<tool_call|>", ("", "<|tool_call>call:g{}<tool_call|>", [])),
    ("gemma4", "<|tool_call>call: f {n:2}<tool_call|>", ("", "", [("f", '{"n": 2}')])),
    ("qwen3_xml", "<function= f >\n</function>", ("", "", [("f", "{}")])),
    ("mistral", "[TOOL_CALLS]f [ARGS]{}", ("", "", [("f", "{}")])),
    ("gemma4", "So <|channel>thought\nHm<channel|>yes.<channel|>", ("Hm", "So yes.", [])),
    ("gemma4", "<|channel>thought\n<channel|>thought so", ("", "thought so", [])),
    ("granite", "<think>Hm</think><response>a </response> tag</response>\n", ("Hm", "a </response> tag", [])),
    ("granite", "<response>XML</response>", ("", "<response>XML</response>", [])),
]


def text_of(part):
    return part.name if isinstance(part, ToolCall) else part.text


def parser(format, *, thinking=False, single=False):
    tool_use = ToolUse([FUNCTION], required=False, single=single)
    opened = THINK if thinking else None
    return MarkedReply(DETECTED_REASONING, opened, calls=(CALL_FORMATS[format],), tool_use=tool_use).parser()


def read(format, pieces, *, stopped=False, **more):
    reply = parser(format, **more)
    events = [part for piece in pieces[:-1] for part in reply.push(piece, last=False)]
    return parts_of([*events, *reply.push(pieces[-1], last=True, stopped=stopped)])


@pytest.mark.parametrize(("format", "text", "expected"), CASES)
def test_a_reply_has_the_same_parts_whole_and_character_by_character(format, text, expected):
    assert read(format, [text]) == read(format, [*text, ""]) == expected


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ("<parameter=s>\n 12\n\n</parameter>\n<parameter=n>\n12\n</parameter>\n", {"s": " 12\n", "n": 12}),
        ("<parameter=b>True</parameter><parameter=o>None</parameter>", {"b": True, "o": None}),
        ("<parameter=l>\n[1, 2.5]\n</parameter><parameter=e>\n1\n</parameter>", {"l": [1, 2.5], "e": "1"}),
        ("<parameter=l>\n['a', None]\n</parameter><parameter=n>2.0</parameter>", {"l": ["a", None], "n": 2}),
        ("<parameter=n>\nfew\n</parameter><parameter=l>[NaN]</parameter>", {"n": "few", "l": "[NaN]"}),
        ('<parameter=x>\n7\n</parameter><parameter=y>{"a": 1}</parameter>', {"x": "7", "y": {"a": 1}}),
        ("<parameter=cycle>a</parameter><parameter=junk>b</parameter>", {"cycle": "a", "junk": "b"}),
        ("<parameter=s>\nno end\n<parameter=n>\n1\n", {"s": "no end", "n": 1}),
        (
            "<parameter=s>\n<a>\n</parameter>\n</a>\n</function>\n.\n</parameter>\n",
            {"s": "<a>\n</parameter>\n</a>\n</function>\n."},
        ),
        ("<parameter=s>\n</parameter>\n", {"s": ""}),
    ],
)
def test_qwens_values_are_typed_by_the_schema(elements, expected):
    text = f"<tool_call>\n<function=f>\n{elements}</function>\n</tool_call>"
    assert (
        read("qwen3_xml", [text]) == read("qwen3_xml", list(text)) == ("", "", [("f", json.dumps(expected))])
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            f'{{s:{Q}a"\\,}}<tool_call|>{Q},x:{{y:[1,true,null,{{}}]}}}}',
            {"s": 'a"\\,}<tool_call|>', "x": {"y": [1, True, None, {}]}},
        ),
        (f"{{ n : {Q}2{Q} , s: 007, l:[{Q}1.5{Q}], o:None }}", {"n": 2, "s": "007", "l": [1.5], "o": None}),
        (f'{{"a b": "\\u00e9\\"", {Q}c:{Q}:word}}', {"a b": 'é"', "c:": "word"}),
        ("{s:'Oslo, NO','n':'2',x:['it's', 'a\\', b']}", {"s": "Oslo, NO", "n": 2, "x": ["it's", "a', b"]}),
        ("{s:'tis}", {"s": "'tis"}),
        ("{x:{y:[1", {"x": {"y": [1]}}),
        ("{stray,n:1,}", {"n": 1}),
        ("", {}),
    ],
)
def test_gemmas_arguments_become_json(arguments, expected):
    text = f"<|tool_call>call:f{arguments}<tool_call|>"
    call = ("f", json.dumps(expected, ensure_ascii=False))
    assert read("gemma4", [text]) == read("gemma4", list(text)) == ("", "", [call])


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        (
            "<arg_key>s</arg_key><arg_value> 12\n</arg_value><arg_key>n</arg_key><arg_value>12</arg_value>",
            {"s": " 12\n", "n": 12},
        ),
        ("\n<arg_key>l</arg_key>\n<arg_value>[1, 2.5]</arg_value>\n", {"l": [1, 2.5]}),
        (
            "<arg_key>s</arg_key><arg_value>a</arg_value> b</tool_call>.</arg_value>",
            {"s": "a</arg_value> b</tool_call>."},
        ),
        ("<arg_key>s</arg_key><arg_value>no end", {"s": "no end"}),
        ("<arg_key>s</arg_key>\nno start</arg_value>", {"s": "no start"}),
        ("<arg_key>s</arg_key><arg_key>b</arg_key><arg_value>true</arg_value>", {"b": True}),
    ],
)
def test_glms_values_are_typed_by_the_schema(pairs, expected):
    text, call = f"<tool_call>f{pairs}</tool_call>", ("f", json.dumps(expected))
    assert read("glm45", [text]) == read("glm47", list(text)) == ("", "", [call])


SCRAPS = [
    *sorted({marker for each in (*CALL_FORMATS.values(), *DETECTED_REASONING) for marker in each.markers}),
    *(F, F[:30], "f", "thought", "<function=f>", "<parameter=s>", "<parameter=n>", "call:f{", "s:", "n:"),
    *'{}[]"\\ \n1a<,:',
    "'",
]
STARTS = [
    "",
    "<tool_call><function=f><parameter=s>",
    "<|tool_call>call:f{",
    "[TOOL_CALLS]f",
    "<tool_call>f<arg_key>s</arg_key><arg_value>",
    "<think></think><response>",
]


@given(
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=10),
    st.booleans(),
    st.booleans(),
)
def test_the_parts_of_any_text_do_not_depend_on_how_it_is_cut(start, scraps, thinking, stopped):
    def outcome(format, pieces):
        try:
            return read(format, pieces, thinking=thinking, stopped=stopped)
        except Refusal as refusal:
            return str(refusal)

    text = start + "".join(scraps)
    for format in CALL_FORMATS:
        assert outcome(format, [text]) == outcome(format, list(text))


@pytest.mark.parametrize(
    ("format", "pieces"),
    [
        ("hermes", ['<tool_call>{"name": "f", "argu', 'ments": {"s": "a', 'b"}}']),
        ("mistral", ["[TOOL_CALLS]f[AR", 'GS]{"s": "a', 'b"}']),
        ("qwen3_xml", ["<tool_call>\n<function=f", ">\n<parameter=s>\na", "b\n</parameter>\n</function>"]),
        ("glm47", ["<tool_call>f", "<arg_key>s</arg_key><arg_value>a", "b</arg_value></tool_call>"]),
        ("gemma4", ["<|tool_call>call:f", f"{{s:{Q}a", f"b{Q}}}"]),
    ],
)
def test_arguments_are_passed_on_as_they_come(format, pieces):
    reply = parser(format)
    assert ["".join(map(text_of, reply.push(each, last=False))) for each in pieces] == [
        "",
        'f{"s": "a',
        'b"}',
    ]


def test_only_the_first_call_counts_where_one_is_wanted():
    assert read("granite", [f"<|tool_call|>[{F}, {F}]"], single=True) == ("", "", [("f", ARGUMENTS)])


XML = "<tool_call>\n<function=f>\n"


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("qwen3_xml", XML + "<parameter=s>\nOslo\n</tool_call>", {"s": "Oslo"}),
        ("qwen3_xml", XML + "<parameter=s>\nOslo</function></tool_call>", {"s": "Oslo"}),
        ("qwen3_xml", XML + "<parameter=s>\nOslo\n</parameter>\n", {"s": "Oslo"}),
        ("qwen3_xml", XML + "<parameter=s>\nOslo", {"s": "Oslo"}),
        ("qwen3_xml", XML + "<parameter=n>\n2", {"n": 2}),
        ("mistral", "[TOOL_CALLS]f[ARGS]", {}),
        ("gemma4", "<|tool_call>call:f{l:[1,2", {"l": [1, 2]}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ["]", {"b":', {"a": ["]", {"b": None}]}),
    ],
)
def test_a_reply_that_stops_inside_a_call_has_arguments_that_are_json(format, text, expected):
    for pieces in [text], list(text):
        ((_, arguments),) = read(format, pieces, stopped=True)[2]
        assert json.loads(arguments) == expected


NOW = XML + "</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "stopped", "expected"),
    [
        (f"I need it.\n{NOW}", True, ("I need it.", "", [("f", "{}")])),
        (f"A <tool_call> tag.\n{NOW}", True, ("A <tool_call> tag.", "", [("f", "{}")])),
        (f"Maybe {NOW}\n</think>\nNo.", True, (f"Maybe {NOW}", "No.", [])),
        (f"Maybe {NOW} or", False, (f"Maybe {NOW} or", "", [])),
        ("A <tool_call> tag.", True, ("A <tool_call> tag.", "", [])),
    ],
)
def test_a_call_in_reasoning_counts_if_the_reply_stops_without_closing_that(text, stopped, expected):
    for pieces in [text], list(text):
        assert read("qwen3_xml", pieces, thinking=True, stopped=stopped) == expected


@pytest.mark.parametrize("text", ['<|python_tag|>f.call(s="Oslo")', "<|python_tag|>[f()]", ' [f(s="Oslo")]'])
def test_a_call_that_llama_writes_as_python_is_refused_by_name(text):
    with pytest.raises(Refusal, match="pythonic"):
        read("llama3_json", list(text))
