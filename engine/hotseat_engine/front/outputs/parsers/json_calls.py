"""The formats in which a tool call is a JSON object with a name: those of Hermes, Granite, Llama and Phi."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Schema

# The start of a call, up to the brace that opens its arguments.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


@dataclass(frozen=True)
class JsonCalls:
    """A `CallFormat` that is described by the text around its objects."""

    openers: tuple[str, ...]
    # The text before the first call, between two calls, and after the last.
    before: str
    between: str
    after: str
    # The key under which the object has the arguments.
    key: str = "arguments"
    bare: bool = False
    closer: str = "</tool_call>"

    @property
    def wrappers(self) -> tuple[str, ...]:
        return (*self.openers, self.closer)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.wrappers

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        """If the name comes first, the arguments are streamed. Otherwise it waits for the whole object."""
        if not (yield from cursor.peek("{")):
            return ""
        scan = _Scan()
        while True:
            head = _HEAD.match(cursor.text)
            if head and isinstance(name := _decoded(head[1]), str) and name in sink.functions:
                sink.begin(name)
                cursor.cut(head.end())
                yield from stream_arguments(cursor, sink)
                # Mistral's object goes on with an id.
                cursor.unread("{")
                yield from _skip_object(cursor)
                return None
            if scan.advance(cursor.text) or cursor.ended:
                break
            yield
        call = _decoded(text := cursor.cut(scan.at))
        if not (
            isinstance(call, dict) and isinstance(name := call.get("name"), str) and name in sink.functions
        ):
            return text
        arguments = call.get("arguments", call.get("parameters")) or {}
        sink.begin(name)
        sink.arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        sink.end()
        return None

    def written(self, calls: Sequence[Call]) -> str:
        objects = (as_json({"name": name, self.key: arguments}) for name, arguments in calls)
        return self.before + self.between.join(objects) + self.after

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        call = writer.any_of(self.object_lark(writer, name, schema) for name, schema in functions.items())
        more = "" if single or self.bare else f"({writer.literal(self.between)} {call})*"
        opened = writer.literal(self.before.removeprefix(self.openers[0]))
        return writer.rule(f"{opened} {call} {more} {writer.literal(self.after)}")

    def object_lark(self, writer: LarkWriter, name: str, schema: Schema) -> str:
        head = f'{{"name": {as_json(name)}, "{self.key}": '
        return f'{as_json(head)} {writer.json(schema.standalone())} "}}"'


HERMES = JsonCalls(("<tool_call>",), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
GRANITE_3 = JsonCalls(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]")
LLAMA_3 = JsonCalls(("<|python_tag|>",), "", "; ", "", key="parameters", bare=True)
PHI_4 = JsonCalls(("<|tool_call|>",), "<|tool_call|>[", ", ", "]<|/tool_call|>", closer="<|/tool_call|>")
FUNCTOOLS = JsonCalls(("functools[",), "functools[", ", ", "]")


def stream_arguments(cursor: Cursor, sink: CallSink) -> Reading[None]:
    """Passes on the JSON object at the cursor as it comes."""
    scan = _Scan()
    while True:
        closed = scan.advance(cursor.text)
        sink.arguments(cursor.cut(scan.at))
        scan.at = 0
        if closed:
            sink.end()
        if closed or cursor.ended:
            return
        yield


def closing(arguments: str) -> str | None:
    """The text that makes JSON of unfinished arguments, if any does."""
    if not arguments:
        return "{}"
    scan, closers = _Scan(), []
    for character in arguments:
        if not scan.quoted and character in "{[":
            closers.append("}" if character == "{" else "]")
        elif not scan.quoted and character in "}]" and closers:
            closers.pop()
        scan.at = 0
        scan.advance(character)
    quote = "\\" * scan.escaped + '"' * scan.quoted
    endings = (quote + value + "".join(reversed(closers)) for value in ("", "null", ": null"))
    return next((each for each in endings if _decoded(arguments + each) is not None), None)


@dataclass
class _Scan:
    """Finds the end of a JSON object in a text that grows."""

    depth: int = 0
    at: int = 0
    quoted: bool = False
    escaped: bool = False

    def advance(self, text: str) -> bool:
        """Moves `at` past the object's end, and returns True, or else to the end of the text."""
        for character in text[self.at :]:
            self.at += 1
            if self.escaped or (self.quoted and character == "\\"):
                self.escaped = not self.escaped
            elif character == '"':
                self.quoted = not self.quoted
            elif not self.quoted and character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return True
        return False


def _skip_object(cursor: Cursor) -> Reading[None]:
    scan = _Scan()
    while not scan.advance(cursor.text) and not cursor.ended:
        yield
    cursor.cut(scan.at)


def _decoded(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
