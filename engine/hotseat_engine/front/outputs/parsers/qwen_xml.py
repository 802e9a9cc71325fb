"""The tool calls of Qwen3-Coder and its successors, in which each argument is an element with unquoted text.

    <tool_call>
    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>
    </tool_call>

Only the function's schema tells the number 2 from the string "2".
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.json_calls import HERMES, stream_arguments
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Property, Schema

_FUNCTION, _PARAMETER, _PARAMETER_END = "<function=", "<parameter=", "</parameter>"
_CALL_ENDS = ("</function>", "</tool_call>")
_TAGS = (_PARAMETER, _PARAMETER_END, *_CALL_ENDS)
# A value ends at its closing tag or, if the model forgets that, at the next parameter or the call's end.
_VALUE_ENDS = (
    f"\n{_PARAMETER_END}",
    _PARAMETER_END,
    f"\n{_PARAMETER}",
    *(f"\n{end}" for end in _CALL_ENDS),
    *_CALL_ENDS,
)


class QwenXmlCalls:
    """A `CallFormat`. The models often leave out `<tool_call>`, so `<function=` opens a call too."""

    openers = ("<tool_call>", _FUNCTION)
    wrappers = ("<tool_call>", *_CALL_ENDS)
    markers = (*openers, *_TAGS)
    bare = False

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        if not (function := (yield from cursor.take_name(_FUNCTION, sink.functions, (">",)))):
            return ""
        sink.begin(function)
        cursor.cut(1)
        yield from cursor.skip()
        if (yield from cursor.peek("{")):
            # Some fine-tunes of Llama have the same opener, and then JSON.
            yield from stream_arguments(cursor, sink)
            return None
        sink.arguments("{")
        separator = ""
        while True:
            yield from cursor.until(_PARAMETER, *_CALL_ENDS)
            if (tag := (yield from cursor.take(_PARAMETER, *_CALL_ENDS))) != _PARAMETER:
                break
            name = (yield from cursor.until(">")).strip()
            if (yield from cursor.take(">\n", ">")):
                sink.arguments(f"{separator}{as_json(name)}: ")
                yield from _read_value(cursor, sink, sink.functions[function].member(name))
                separator = ", "
        if tag:
            sink.arguments("}")
            sink.end()
        return None

    def written(self, calls: Sequence[Call]) -> str:
        def call(name: str, arguments: dict[str, Any]) -> str:
            elements = (
                f"{_PARAMETER}{key}>\n{_unquoted(each)}\n{_PARAMETER_END}\n"
                for key, each in arguments.items()
            )
            return f"<tool_call>\n{_FUNCTION}{name}>\n{''.join(elements)}</function>\n</tool_call>"

        return "\n".join(call(*each) for each in calls)

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        call = writer.any_of(_function_lark(writer, name, schema) for name, schema in functions.items())
        more = "" if single else f"({writer.literal(HERMES.between)} {call})*"
        return writer.rule(rf'"\n" {call} {more} {writer.literal(HERMES.after)}')


QWEN_XML = QwenXmlCalls()


def _read_value(cursor: Cursor, sink: CallSink, schema: Schema) -> Reading[None]:
    """A string is streamed. Any other value waits for its end, which decides its type."""
    quoted = schema.enforced and not _is_unquoted(schema)
    if schema.types == {"string"} and not quoted:
        sink.arguments('"')
        if (yield from _stream_text(cursor, lambda text: sink.arguments(as_json(text)[1:-1]))):
            sink.arguments('"')
        return
    pieces: list[str] = []
    if (yield from _stream_text(cursor, pieces.append)) or cursor.stopped:
        text = "".join(pieces)
        sink.arguments(text if quoted and _is_json(text) else as_json(schema.typed(text)))


def _stream_text(cursor: Cursor, emit: Callable[[str], None]) -> Reading[bool]:
    """Returns whether the value is complete. A tag is part of the value unless the call goes on after it."""
    while end := (yield from cursor.stream(_VALUE_ENDS, emit)):
        if end.endswith(_PARAMETER):
            return True
        read = cursor.cut(len(end)) + (yield from cursor.skip())
        closed = end.endswith(_PARAMETER_END)
        follows = (_PARAMETER, *_CALL_ENDS) if closed else ("</tool_call>", "<tool_call>", _FUNCTION)
        if (yield from cursor.peek(*follows)) or any(tag.startswith(cursor.text) for tag in follows):
            cursor.unread("" if closed else read)
            return True
        emit(end)
        cursor.unread(read.removeprefix(end))
    return False


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def _leaves(schema: Schema, depth: int = 3) -> list[Schema]:
    """The schemas behind its references and unions."""
    alternatives = schema.alternatives if depth else None
    if not alternatives or len(alternatives) > 8:
        return [schema]
    return [leaf for each in alternatives for leaf in _leaves(each, depth - 1)]


def _is_unquoted(schema: Schema) -> bool:
    """Whether a grammar can hold it as unquoted text. If not, it is held as JSON, with quotes."""

    def is_text(leaf: Schema) -> bool:
        if choices := leaf.choices:
            return not any(tag in _unquoted(choice) for choice in choices for tag in _TAGS)
        return leaf.text_bounds is not None or leaf.keywords.get("type") == "null"

    return schema.types <= {"string", "null"} and all(map(is_text, _leaves(schema)))


def _function_lark(writer: LarkWriter, name: str, schema: Schema) -> str:
    properties = schema.properties if schema.separable else None
    if schema.is_any_object:
        elements = rf"({as_json(_PARAMETER)} /[^<>\n]+>\n/ {_text_lark(writer, (0, None))})*"
    elif properties is not None and all(
        ">" not in each.name and each.name == each.name.strip() for each in properties
    ):
        elements = " ".join(_element_lark(writer, each) for each in properties)
    else:
        # Elements cannot express this schema. The models know Hermes's form too, which can express any.
        return HERMES.object_lark(writer, name, schema)
    head = as_json(f"{_FUNCTION}{name}>\n")
    return f'{head} {elements} "</function>"'


def _element_lark(writer: LarkWriter, parameter: Property) -> str:
    end, values = f"\n{_PARAMETER_END}\n", []
    if _is_unquoted(parameter.schema):
        for leaf in _leaves(parameter.schema):
            if bounds := leaf.text_bounds:
                values.append(_text_lark(writer, bounds))
            else:
                values += [as_json(_unquoted(choice) + end) for choice in leaf.choices or [None]]
    elif not parameter.schema.keywords:
        values = [_text_lark(writer, (0, None))]
    else:
        values = [f"{writer.json(parameter.schema.standalone())} {as_json(end)}"]
    head = as_json(f"{_PARAMETER}{parameter.name}>\n")
    return f"({head} {writer.any_of(values)}){'' if parameter.required else '?'}"


def _text_lark(writer: LarkWriter, bounds: tuple[int, int | None]) -> str:
    """A string with its closing tag, as one terminal, so that the lexer knows where the string ends."""
    end = as_json(f"\n{_PARAMETER_END}\n")
    return writer.terminal(f"{writer.text(_TAGS, bounds)} {end}")
