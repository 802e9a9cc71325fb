"""Gemma 4's tool calls, such as `<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`.

The arguments are like JSON, but keys are bare, and a string lies between two markers and has no escapes. JSON
is read in their place too, so a grammar can leave to llguidance any value whose schema is beyond this module.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from hotseat_engine.front.outputs.parsers.cursor import SPACE, Cursor, Reading
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Property, Schema

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_BARE_KEY = r"[\w$@.-]+"
_SCALARS = {"type": ["boolean", "null", "number"]}


class Gemma4Calls:
    """A `CallFormat`. The model ends its calls with `<|tool_response>`, where the results will go."""

    openers = (_OPENER,)
    wrappers = (_OPENER, _CLOSER, "<|tool_response>")
    markers = (*wrappers, _QUOTE)
    bare = False

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        if not (name := (yield from cursor.take_name("call:", sink.functions, ("{", _CLOSER)))):
            return ""
        sink.begin(name)
        yield from cursor.take("{")
        yield from _read_arguments(cursor, sink, sink.functions[name])
        return None

    def written(self, calls: Sequence[Call]) -> str:
        return "".join(f"{_OPENER}call:{name}{_written(arguments)}{_CLOSER}" for name, arguments in calls)

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        def arguments(schema: Schema) -> str:
            return _value_lark(writer, schema) if schema.separable else writer.json(schema.standalone())

        call = writer.any_of(
            f"{as_json(f'call:{name}')} {arguments(each)}" for name, each in functions.items()
        )
        more = "" if single else f"({writer.literal(_CLOSER + _OPENER)} {call})*"
        return writer.rule(f"{call} {more} {writer.literal(_CLOSER)}")


GEMMA_4 = Gemma4Calls()


@dataclass
class _Open:
    """An object or an array that has been opened."""

    closer: str
    schema: Schema
    separator: str = ""


def _read_arguments(cursor: Cursor, sink: CallSink, schema: Schema) -> Reading[None]:
    """Translates the arguments into JSON as they come. The call's end closes whatever is still open."""
    sink.arguments("{")
    stack = [_Open("}", schema)]
    while stack:
        yield from cursor.skip(SPACE + ",")
        if not cursor.text:
            return
        if (yield from cursor.take("}", "]")) or (yield from cursor.peek(_CLOSER)):
            sink.arguments(stack.pop().closer)
            continue
        inside, key = stack[-1], None
        if inside.closer == "}" and (key := (yield from _read_key(cursor))) is None:
            continue
        sink.arguments(inside.separator + ("" if key is None else f"{as_json(key)}: "))
        inside.separator, member = ", ", inside.schema.member(key)
        yield from cursor.skip()
        if bracket := (yield from cursor.take("{", "[")):
            sink.arguments(bracket)
            stack.append(_Open("}" if bracket == "{" else "]", member))
        else:
            yield from _read_scalar(cursor, sink, member)
    sink.end()


def _read_key(cursor: Cursor) -> Reading[str | None]:
    """Returns None for a word that no colon follows."""
    pieces: list[str] = []
    if quote := (yield from cursor.take(_QUOTE, '"')):
        yield from _stream_string(cursor, quote, pieces.append)
    else:
        pieces.append((yield from _read_single_quoted(cursor)) or "")
    pieces.append((yield from cursor.until(":", ",", "}", "]", _CLOSER)).strip())
    return "".join(pieces) if (yield from cursor.take(":")) else None


def _read_scalar(cursor: Cursor, sink: CallSink, schema: Schema) -> Reading[None]:
    """The schema corrects a model that quotes a number, or leaves a string bare."""
    quote = yield from cursor.take(_QUOTE, '"')
    if quote and (not schema.types or "string" in schema.types):
        sink.arguments('"')
        if (yield from _stream_string(cursor, quote, lambda text: sink.arguments(as_json(text)[1:-1]))):
            sink.arguments('"')
    elif quote:
        pieces: list[str] = []
        if (yield from _stream_string(cursor, quote, pieces.append)) or cursor.stopped:
            sink.arguments(as_json(schema.typed("".join(pieces))))
    elif (text := (yield from _read_single_quoted(cursor))) is not None:
        sink.arguments(as_json(text if not schema.types or "string" in schema.types else schema.typed(text)))
    else:
        word = (yield from cursor.until(",", "}", "]", _CLOSER)).strip()
        if cursor.text or cursor.stopped:
            only_text = schema.types == {"string"} and word != "null"
            sink.arguments(as_json(word if only_text else schema.at(_SCALARS).typed(word)))


def _read_single_quoted(cursor: Cursor) -> Reading[str | None]:
    """Reads a string in Python's quotes, or else nothing. An apostrophe inside a text does not end it."""
    if not (yield from cursor.take("'")):
        return None
    text = yield from cursor.until("'", _CLOSER)
    while (yield from cursor.take("'")):
        space = yield from cursor.skip()
        escaped = (len(text) - len(text.rstrip("\\"))) % 2
        if not escaped and (not cursor.text or (yield from cursor.peek(",", ":", "}", "]", _CLOSER))):
            return re.sub(r"\\(['\\nt])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)
        text += "'" + space + (yield from cursor.until("'", _CLOSER))
    cursor.unread("'" + text)
    return None


def _stream_string(cursor: Cursor, quote: str, emit: Callable[[str], None]) -> Reading[bool]:
    """Reads a string from after its opening quote, and returns whether it is closed."""
    if quote == _QUOTE:
        yield from cursor.stream((_QUOTE,), emit)
        return bool((yield from cursor.take(_QUOTE)))
    text = yield from cursor.until('"', "\\")
    while escape := (yield from cursor.take('\\"', "\\\\", "\\")):
        text += escape + (yield from cursor.until('"', "\\"))
    try:
        emit(msgspec.json.decode(f'"{text}"'))
    except ValueError:
        emit(text)
    return bool((yield from cursor.take('"')))


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_key(key)}:{_written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) and _QUOTE not in value else as_json(value)


def _key(name: str) -> str:
    return name if re.fullmatch(_BARE_KEY, name) else as_json(name)


def _value_lark(writer: LarkWriter, schema: Schema) -> str:
    if not schema.keywords:
        return _any_value_lark(writer)
    if schema.is_any_object:
        return _any_object_lark(writer)
    if schema.types and schema.types <= {"boolean", "integer", "null", "number"}:
        return writer.json(schema.standalone())
    if alternatives := schema.alternatives:
        # The key is the schema's identity, so that a reference back to it ends here.
        key = f"{id(schema.root)} {schema.keywords}"
        return writer.recursive(key, lambda: " | ".join(_value_lark(writer, each) for each in alternatives))
    if (choices := schema.choices) and _QUOTE not in str(choices):
        return writer.any_of(writer.literal(_written(choice)) for choice in choices)
    if bounds := schema.text_bounds:
        return _string_lark(writer, bounds)
    if (properties := schema.properties) is not None:
        # Gemma's template shows properties in the alphabet's order, and JSON is held to the schema's.
        members = [(each, _value_lark(writer, each.schema)) for each in properties]
        orders = [members, sorted(members, key=lambda member: member[0].name.lower())]
        return writer.any_of(f'"{{" {_members_lark(writer, order)} "}}"' for order in orders)
    if (counts := schema.bounds("array", "minItems", "maxItems", "items")) and counts[1] != 0:
        (least, most), item = counts, _value_lark(writer, schema.at(schema.keywords.get("items", True)))
        rest = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return writer.rule(f'"[" ({item} {rest}){"" if least else "?"} "]"')
    return writer.json(schema.standalone())


def _members_lark(writer: LarkWriter, members: list[tuple[Property, str]]) -> str:
    """The properties in this order, with a comma between those that are there. It builds from the last."""
    first = rest = ""
    for each, value in reversed(members):
        member = f"{as_json(_key(each.name) + ':')} {value}"
        first = writer.rule(
            f"{member} {rest}" if each.required else f"{member} {rest} | {first or as_json('')}"
        )
        rest = writer.rule(f'("," {member}){"" if each.required else "?"} {rest}')
    return first


def _string_lark(writer: LarkWriter, bounds: tuple[int, int | None] = (0, None)) -> str:
    return writer.rule(f"{writer.literal(_QUOTE)} {writer.through(_QUOTE, writer.text([_QUOTE], bounds))}")


def _any_object_lark(writer: LarkWriter) -> str:
    member = f"/{_BARE_KEY}:/ {_any_value_lark(writer)}"
    return writer.rule(f'"{{" ({member} ("," {member})*)? "}}"')


def _any_value_lark(writer: LarkWriter) -> str:
    def body() -> str:
        value = _any_value_lark(writer)
        array = f'"[" ({value} ("," {value})*)? "]"'
        return " | ".join([_string_lark(writer), writer.json(_SCALARS), array, _any_object_lark(writer)])

    return writer.recursive("any value", body)
