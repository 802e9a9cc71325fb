"""In every format, a grammar allows just the calls that fit their schemas, and the parser reads those."""

import datetime
import json
from random import Random
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

from hotseat_engine.front.inputs.grammars import grammar_of
from hotseat_engine.ipc.vocabulary import Vocabulary, compiled, read_vocabulary, write_vocabulary
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.chat.agent import (
    CALLS,
    MARKERS,
    THOUGHTS,
    TOOLS,
    Model,
    template,
    write_vocabulary_with,
)

HI = [{"role": "user", "content": "hi"}]
ENDINGS = [
    "</think>",
    "[/THINK]",
    "<channel|>",
    '<|"|>',
    "\n</parameter>\n",
    "</parameter>",
    "</arg_value>",
    '"',
    "]",
    "}",
]
PARSERS = {
    "hermes": "hermes",
    "granite": "granite",
    "llama": "llama3_json",
    "mistral": "mistral",
    "mistral 7B": "mistral",
    "mistral named": "mistral",
    "mistral with ids": "mistral",
    "xml": "qwen3_coder",
    "gemma": "gemma4",
    "glm 4.5": "glm45",
    "glm 4.7": "glm47",
    "functools": "phi4_mini_json",
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Tree(Strict):
    leaf: bool
    rest: "Tree | None" = None


class Flat(Strict):
    zone: Annotated[str, Field(min_length=1, max_length=3)]
    count: Annotated[int, Field(ge=1, le=5)]
    mode: Literal["1", "b c", "null"] = "1"
    note: Annotated[str, Field(max_length=4)] | None = None
    odd: Literal[1, "1", None] = Field(None, alias="a: b")


class Nested(Strict):
    tree: Tree
    pair: Annotated[list[Literal["x", "y"]], Field(min_length=1, max_length=2)]
    either: Annotated[int, Field(ge=5, le=9)] | Annotated[str, Field(max_length=2)]
    code: Annotated[str, Field(pattern='^[0-9"]{2}$')]
    day: datetime.date | None = None


class Loose(Strict):
    anything: Any
    text: str
    table: dict[str, Any]


SHAPES = {"flat": Flat, "nested": Nested, "loose": Loose, "table": RootModel[dict[str, bool]], "tree": Tree}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Held:
    """A model in one format, and what its grammars allow."""

    def __init__(self, folder, calls_as, parser=None):
        self.write = CALLS[calls_as]
        self.model = Model(folder, template("no-system"), parser or PARSERS[calls_as], "qwen3")
        tokenizer = self.model.tokenizer
        self.vocabulary = read_vocabulary(
            write_vocabulary(Vocabulary(tokenizer.serialized(), 1024, [tokenizer.end_token]))
        )

    def ask(self, **body):
        self.turn = turn = self.model.ask(HI, **body)
        grammar = grammar_of(None, turn.request.tool_use, turn.reply_format, turn.tokenizer.marker_id)
        self.matcher = compiled(self.vocabulary, grammar.encoded.decode())
        return self.matcher.get_error() or "".join(self.matcher.get_grammar_warnings())

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.turn.tokens_of(text)[:-1]) and matcher.is_accepting()

    def wander(self, random):
        """Samples a reply from the allowed tokens, and prefers closing markers so that the reply ends."""
        matcher, tokenizer, tokens = self.matcher.deep_copy(), self.turn.tokenizer, []
        while tokens[-1:] != [tokenizer.end_token] and len(tokens) < 600:
            ending = self.turn.tokens_of(random.choice(ENDINGS))[:-1]
            if matcher.validate_tokens(ending) < len(ending):
                mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                ending = [random.choice(np.flatnonzero(mask).tolist())]
            tokens += ending
            assert all(map(matcher.consume_token, ending)), matcher.get_error()
        return tokens


@pytest.fixture(params=[(each, tokens) for each in PARSERS for tokens in (False, True)], ids=str)
def held(request, plain, marked):
    calls_as, markers_are_tokens = request.param
    return Held(marked if markers_are_tokens else plain, calls_as)


GOOD = ("weather", {"city": "Os\nlo", "days": 2, "near": {"at": [1.5]}})
WRONG = [("weather", {"days": "x"}), ("weather", {"near": {"at": [True]}}), ("now", {"a": 1}), ("other", {})]


def test_a_required_call_is_held_to_its_schema(held):
    assert not held.ask(tool_choice="required")
    good = held.write([GOOD])
    assert all(map(held.allows, [good, THOUGHTS["think"].format("Hm", good), held.write([("now", {})])]))
    assert held.allows(held.write([GOOD, GOOD])) == (held.write is not CALLS["llama"])
    assert not any(map(held.allows, ["Hi", f"Hi {good}", *(held.write([call]) for call in WRONG)]))


def test_a_named_choice_allows_one_call_of_that_function(held):
    assert not held.ask(tool_choice={"type": "function", "function": {"name": "weather"}})
    texts = map(held.write, [[GOOD], [GOOD, GOOD], [("now", {})]])
    assert list(map(held.allows, texts)) == [True, False, False]


def test_only_a_strict_function_is_held_where_a_call_is_optional(held):
    strict = tool(**TOOLS[0]["function"], strict=True)
    assert not held.ask(tools=[strict, TOOLS[1]])
    good, wrong = held.write([GOOD]), held.write(WRONG[:1])
    assert all(map(held.allows, ["Hi", good, held.write([("now", {"a": [1, {"b": "c"}], "d": "e"})])]))
    smuggled = [f"Hi {opener}{wrong}" for opener in held.turn.reply_format.openers]
    assert not any(map(held.allows, [wrong, *smuggled]))


@pytest.mark.parametrize("calls_as", ["hermes", "mistral", "xml", "gemma", "glm 4.5"])
@pytest.mark.parametrize("name", SHAPES)
def test_whatever_a_grammar_allows_is_read_as_a_call_that_fits(marked, calls_as, name):
    held, random = Held(marked, calls_as), Random(0)
    assert not held.ask(
        tools=[tool(name, SHAPES[name].model_json_schema())],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    answers = [held.turn.answer_of(held.wander(random)) for _ in range(8)]
    ended = [answer.parts for answer in answers if answer.finish != "length"]
    assert len(ended) >= 3
    for _, content, [(called, arguments)] in ended:
        assert (content, called) == ("", name)
        SHAPES[name].model_validate_json(arguments)


@pytest.mark.parametrize("special", [False, True])
def test_glm_may_begin_with_its_line_break_whether_or_not_its_tags_are_special_tokens(tmp_path, special):
    file = write_vocabulary_with(tmp_path, MARKERS) / "tokenizer.json"
    content = json.loads(file.read_text())
    for token in content["added_tokens"][1:]:
        token["special"] = special
    file.write_text(json.dumps(content))
    held = Held(tmp_path, "glm 4.5")
    held.model = Model(tmp_path, template("glm-style"))
    assert not held.ask(tool_choice="required")
    text = THOUGHTS["glm 4.5"].format("Hm", held.write([GOOD]))
    assert held.allows(text)
    assert held.turn.answer(text).decoded == ("Hm", "", [GOOD])


def test_gemma_may_write_properties_in_the_order_of_its_template(marked):
    held = Held(marked, "gemma")
    assert not held.ask(tools=[tool("flat", Flat.model_json_schema())], tool_choice="required")
    assert held.allows(held.write([("flat", {"zone": "a", "count": 1, "note": None})]))
    assert held.allows('<|tool_call>call:flat{zone:<|"|>a<|"|>,count:1}<tool_call|>')
    assert not held.allows(held.write([("flat", {"zone": "a"})]))


@pytest.mark.parametrize("calls_as", ["hermes", "mistral named", "xml", "gemma"])
def test_a_call_of_one_of_300_tools_can_be_required(marked, calls_as):
    def parameters(number):
        own = {
            f"kind_{number}": {"enum": [f"a{number}", "b"]},
            "limit": {"type": "integer", "maximum": number},
        }
        texts = {f"text_{at}": {"type": "string", "description": "Words. " * 400} for at in range(6)}
        return {"type": "object", "properties": own | texts, "required": [f"kind_{number}"]}

    held = Held(marked, calls_as)
    assert not held.ask(
        tools=[tool(f"mcp__server__f{at}", parameters(at)) for at in range(300)], tool_choice="required"
    )
    assert held.allows(held.write([("mcp__server__f299", {"kind_299": "a299", "limit": 7, "text_3": "x"})]))
    assert not held.allows(held.write([("mcp__server__f299", {"kind_298": "a298"})]))


@pytest.mark.parametrize("calls_as", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "colour"}, "colour"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#/$defs/nowhere"}, "nowhere"),
        ({"type": "string", "maxLength": "3"}, "maxLength"),
        ({"type": "object", "required": 1}, "required"),
        (7, "object or boolean"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_named_in_any_format(plain, calls_as, schema, fault):
    parameters = {"properties": {"a": schema}, "required": ["a"]}
    assert fault in Held(plain, calls_as).ask(tools=[tool("f", parameters)], tool_choice="required")


def test_an_endless_chain_of_references_is_refused(plain):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(2000)}
    parameters = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain}
    with pytest.raises(Refusal, match="nested too deeply"):
        Held(plain, "gemma").ask(tools=[tool("f", parameters)], tool_choice="required")


def test_references_that_multiply_a_schema_are_refused(plain):
    properties = {str(at): {"type": "array", "items": {"$ref": "#/$defs/a"}} for at in range(2000)}
    parameters = {"properties": properties, "$defs": {"a": {"const": "a" * 2**17}}}
    with pytest.raises(Refusal, match="too long a grammar"):
        Held(plain, "xml").ask(tools=[tool("f", parameters)], tool_choice="required")
