"""What a request demands of its answer's form, as one llguidance grammar."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError

from hotseat_engine.front.apis.openai.conversation import Function
from hotseat_engine.front.apis.openai.protocol import ChatRequest, GenerationRequest
from hotseat_engine.front.outputs.parsers.json_format import CLOSER, CallFormat
from hotseat_engine.front.outputs.parsers.json_parser import Expected
from hotseat_engine.front.requests.validation import bad

# With free white space, a small model writes it until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_SCHEMA_NOTES = {"name", "description", "strict"}
_LONGEST_GRAMMAR = 2**20
# Forced text would be tokenized, and one that spells a special token would become that token.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Unlike the other parsers at hand, it bounds the depth.
_SCHEMA = TypeAdapter(dict[str, Any])
_TEXT = r"/(.|\n)*/"


@dataclass(frozen=True)
class Form:
    """A grammar in one of llguidance's formats, or in `regex`, `choice` or `gbnf`, which become Lark."""

    param: str
    part: dict[str, Any]


@dataclass(frozen=True)
class ToolUse:
    functions: list[Function]
    required: bool
    single: bool


def tool_use(request: ChatRequest) -> ToolUse | None:
    choice, functions = request.tool_choice, {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise bad("tools", "two functions have the same name")
    names, mode, single = list(functions), choice, not request.parallel_tool_calls
    if not isinstance(choice, str):
        if choice.type == "function" and choice.function:
            names, mode, single = [choice.function.name], "required", True
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            names, mode = (
                [tool.function.name for tool in choice.allowed_tools.tools],
                choice.allowed_tools.mode,
            )
        else:
            raise bad("tool_choice", f"one of type {choice.type} needs the field {choice.type}")
    if unknown := [name for name in names if name not in functions]:
        raise bad("tool_choice", f"{unknown[0]} is not among the tools")
    if mode == "required" and not names:
        raise bad("tool_choice", "a call is required, and there are no tools")
    return (
        ToolUse([functions[name] for name in names], mode == "required", single)
        if names and mode != "none"
        else None
    )


def answer_form(request: GenerationRequest) -> Form | None:
    stated: list[tuple[str, str, Any]] = [
        (f"guided_{kind}", kind, getattr(request, f"guided_{kind}"))
        for kind in ("json", "regex", "choice", "grammar")
    ]
    if outputs := request.structured_outputs:
        if lacking := next((name for name, value in outputs.extra.items() if value), None):
            raise bad(f"structured_outputs.{lacking}", "this is not supported; leave it out", "unsupported")
        values = [("json", outputs.json_schema), ("json", _ANY_OBJECT if outputs.json_object else None)]
        values += [(kind, getattr(outputs, kind)) for kind in ("regex", "choice", "grammar")]
        stated += [("structured_outputs", kind, value) for kind, value in values]
    if (format := request.response_format) and format.type != "text":
        if format.type == "json_schema" and format.json_schema is None:
            raise bad("response_format", "one of type json_schema needs the field json_schema")
        stray = format.extra.keys() | (
            format.json_schema.extra.keys() - _SCHEMA_NOTES if format.json_schema else set()
        )
        if stray:
            raise bad("response_format", f"it has {min(stray)}; a schema goes in json_schema.schema")
        named = format.json_schema if format.type == "json_schema" else None
        stated.append(("response_format", "json", named.definition if named else _ANY_OBJECT))
    given = [each for each in stated if each[2] is not None]
    if len(given) > 1:
        raise bad(given[1][0], f"a request can have one kind of structured output, and {given[0][0]} has one")
    return next((Form(param, _part(param, kind, value)) for param, kind, value in given), None)


def grammar_of(
    form: Form | None, tools: ToolUse | None, expected: Expected, single: Callable[[str], int | None]
) -> Form | None:
    """The whole of a reply. `single` gives the id of a marker that is one token. None if anything goes."""
    held = tools and (tools.required or form or any(function.strict for function in tools.functions))
    if not form and not held:
        return None
    lark, parts, answers = _Lark(single), [], []
    if tools and expected.calls:
        calls = lark.calls(tools, expected.calls)
        parts = [_arguments(at, each, exact=tools.required) for at, each in enumerate(tools.functions)]
        answers = [calls] if tools.required or form else lark.text_or(calls, expected.calls)
    if form and not (tools and tools.required):
        parts, answers = [*parts, form.part | {"name": "answer"}], [*answers, "@answer"]
    start = f"start: {lark.thoughts(expected)} ({' | '.join(answers)})"
    whole = {"grammars": [{"lark_grammar": "\n".join([_OPTIONS, start, *lark.rules])}, *parts]}
    param = form.param if form and not (tools and tools.required) else "tools"
    if len(msgspec.json.encode(whole)) > _LONGEST_GRAMMAR:
        raise bad(param, f"its grammar is longer than {_LONGEST_GRAMMAR} bytes")
    return Form(param, whole)


def _part(param: str, kind: str, value: Any) -> dict[str, Any]:
    if kind != "json":
        return {kind: value}
    try:
        schema = _SCHEMA.validate_json(value) if isinstance(value, str) else value
    except ValidationError as error:
        raise bad(param, f"the schema is not a JSON object: {error.errors()[0]['msg']}") from None
    return {"json_schema": {"x-guidance": _SPACING} | schema}


def _arguments(at: int, function: Function, *, exact: bool) -> dict[str, Any]:
    schema = _ANY_OBJECT | (function.parameters or _NO_ARGUMENTS) if exact or function.strict else _ANY_OBJECT
    return _part("tools", "json", schema) | {"name": f"arguments_{at}"}


class _Lark:
    """llguidance never matches a marker that is a token of its own as text, so such a one goes by its id."""

    def __init__(self, single: Callable[[str], int | None]) -> None:
        self.rules = [f"TEXT: {_TEXT}"]
        self._single = single

    def calls(self, tools: ToolUse, format: CallFormat) -> str:
        heads = [f'{{"name": {_quoted(each.name)}, "{format.arguments}": ' for each in tools.functions]
        self.rules.append(
            "call: " + " | ".join(f'{_quoted(head)} @arguments_{at} "}}"' for at, head in enumerate(heads))
        )
        more = "" if tools.single or format.bare else f"({self._literal(format.between, format)} call)*"
        opened = self._literal(format.before.removeprefix(format.openers[0]), format)
        self.rules.append(f"calls: {opened} call {more} {self._literal(format.after, format)}")
        return "calls" if format.bare else f"{self._marker(format.openers[0])} calls"

    def text_or(self, calls: str, format: CallFormat) -> list[str]:
        """Text that spelt an opener would be read as a call, so it has none."""
        self.rules.append(f"FREE: TEXT & ~(TEXT ({' | '.join(map(_quoted, format.openers))}) TEXT)")
        if format.bare:
            self.rules.append(r"PROSE: FREE & /\s*[^{\s](.|\n)*/")
            return ["PROSE", calls]
        return ["FREE", *(f"{self._text_until(opener, 'FREE')} calls" for opener in format.openers)]

    def thoughts(self, expected: Expected) -> str:
        if not expected.thoughts:
            return ""
        opener, closer = expected.thoughts
        rest = rf"{self._text_until(closer)} /\s{{1,2}}/?"
        return rest if expected.thinking else f"({self._marker(opener)} {rest})?"

    def _text_until(self, marker: str, text: str = "TEXT") -> str:
        if self._single(marker) is not None:
            return f"{text} {self._marker(marker)}"
        self.rules.append(f"until_{len(self.rules)}[lazy]: {text} {_quoted(marker)}")
        return f"until_{len(self.rules) - 1}"

    def _literal(self, text: str, format: CallFormat) -> str:
        pieces = re.split(f"({re.escape(format.openers[0])}|{CLOSER})", text)
        return " ".join(
            self._marker(each) if at % 2 else _quoted(each) for at, each in enumerate(pieces) if each
        )

    def _marker(self, text: str) -> str:
        token = self._single(text)
        return _quoted(text) if token is None else f"<[{token}]>"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
