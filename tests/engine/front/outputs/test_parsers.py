import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend

from hotseat_engine.front.inputs.grammars import grammar_of
from hotseat_engine.front.outputs.events import Reasoning, Text, ToolArguments, ToolCall
from hotseat_engine.front.outputs.parsers.json_format import JsonChatFormat
from hotseat_engine.front.outputs.parsers.json_parser import JsonParser, JsonReplyFormat
from hotseat_engine.front.outputs.parsers.json_syntax import SYNTAXES
from hotseat_engine.front.requests.request import Function, ToolUse
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.vocabulary import Vocabulary, compiled, read_vocabulary, write_vocabulary
from tests.models import write_tiny_model

THINK = ("<think>", "</think>")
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
]


def text_of(part):
    return part.name if isinstance(part, ToolCall) else part.text


def read(format, pieces, **more):
    reply = JsonParser(JsonReplyFormat(THINK, calls=SYNTAXES[format], names=frozenset("f"), **more))
    parts = [part for at, piece in enumerate(pieces, 1) for part in reply.push(piece, last=at == len(pieces))]
    calls = []
    for part in parts:
        if isinstance(part, ToolCall):
            calls.append((part.name, ""))
        elif isinstance(part, ToolArguments):
            calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
    return *(
        "".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text)
    ), calls


@pytest.mark.parametrize(("format", "text", "expected"), CASES)
def test_a_reply_has_the_same_parts_whole_and_character_by_character(format, text, expected):
    assert read(format, [text]) == read(format, [*text, ""]) == expected


SCRAPS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    F,
    F[:30],
    *'{}["\\ \na<',
]


@given(
    st.sampled_from(sorted(SYNTAXES)),
    st.lists(st.sampled_from(SCRAPS), min_size=1, max_size=8),
    st.booleans(),
)
def test_the_parts_of_any_text_do_not_depend_on_how_it_is_cut(format, scraps, thinking):
    text = "".join(scraps)
    assert read(format, [text], thinking=thinking) == read(format, list(text), thinking=thinking)


def test_arguments_are_passed_on_as_they_come():
    reply = JsonParser(JsonReplyFormat(calls=SYNTAXES["hermes"], names=frozenset("f")))
    pieces = ['<tool_call>{"name": "f", "argu', 'ments": {"a', '": 1}}']
    assert [[text_of(part) for part in reply.push(each, last=False)] for each in pieces] == [
        [],
        ["f", '{"a'],
        ['": 1}'],
    ]


def test_only_the_first_call_counts_where_one_is_wanted():
    assert read("granite", [f"<|tool_call|>[{F}, {F}]"], single_call=True) == ("", "", [("f", ARGUMENTS)])


@pytest.mark.parametrize("markers_are_tokens", [False, True])
@pytest.mark.parametrize("name", ["hermes", "granite", "llama3_json", "mistral"])
def test_each_formats_grammar_holds_a_strict_call_to_its_schema(tmp_path, name, markers_are_tokens):
    format, folder = SYNTAXES[name], write_tiny_model(tmp_path)
    expected = JsonReplyFormat(THINK, calls=format, names=frozenset("f"))
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(expected.markers if markers_are_tokens else [])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    vocabulary = read_vocabulary(write_vocabulary(Vocabulary(tokenizer.serialized(), 288, [256])))
    function = Function(name="f", strict=True, parameters={"properties": {"a": {"type": "integer"}}})

    def allows(text, required):
        form = grammar_of(None, ToolUse([function], required, single=False), expected, tokenizer.marker_id)
        matcher = compiled(vocabulary, form.encoded.decode())
        assert not matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text, special=False)) and matcher.is_accepting()

    good, wrong = (format.written([{"function": {"name": "f", "arguments": {"a": a}}}]) for a in (1, "x"))
    assert [allows(text, True) for text in (good, f"<think>Hm</think>\n{good}", wrong, "Hi")] == [
        True,
        True,
        False,
        False,
    ]
    assert [allows(text, False) for text in (good, wrong, "Hi")] == [True, False, True]
    assert not any(
        allows(f"Hi {opener}{wrong[len(format.openers[0]) :]}", False) for opener in format.openers
    )
    assert read(name, [good])[2] == [("f", '{"a": 1}')]
    if markers_are_tokens:
        assert JsonChatFormat.of(tokenizer, None, None) == JsonChatFormat(
            format, THINK, shows_tools=False, shows_calls=False
        )
