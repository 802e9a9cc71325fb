"""The tool calls of GLM-4.5 and its successors. From GLM-4.7 on, they have no line breaks.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

from collections.abc import Callable, Mapping, Sequence

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.elements import Elements
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.json_calls import HERMES
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Schema

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_TAGS = _KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class GlmCalls:
    """A `CallFormat`. It reads both spellings, and writes the one that has `gap` between its tags."""

    openers = (_OPENER,)
    wrappers = (_OPENER, _CLOSER)
    markers = (*wrappers, *_TAGS)
    bare = False

    def __init__(self, gap: str) -> None:
        self._gap = gap
        self._elements = Elements(_KEY, _KEY_END + gap + _VALUE, _VALUE_END + gap, (*_TAGS, _CLOSER))

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        if not (function := (yield from cursor.take_name("", sink.functions, (_KEY, _CLOSER)))):
            return ""
        sink.begin(function)
        sink.arguments("{")
        separator = ""
        while (yield from cursor.take(_KEY)):
            name = (yield from cursor.until(_KEY_END, _VALUE, _CLOSER)).strip()
            skipped = yield from cursor.until(_VALUE, _VALUE_END, _KEY, _CLOSER)
            if (yield from cursor.peek(_VALUE_END)):
                # The model has left out the tag that opens the value.
                cursor.unread(_VALUE + skipped.removeprefix(_KEY_END).lstrip())
            if (yield from cursor.take(_VALUE)):
                sink.arguments(f"{separator}{as_json(name)}: ")
                schema, separator = sink.functions[function].member(name), ", "
                yield from self._elements.read_value(cursor, sink, schema, _stream_text)
        if (yield from cursor.take(_CLOSER)):
            sink.arguments("}")
            sink.end()
        return None

    def written(self, calls: Sequence[Call]) -> str:
        return self._gap.join(
            f"{_OPENER}{name}{self._gap}{self._elements.written(arguments)}{_CLOSER}"
            for name, arguments in calls
        )

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        call = writer.any_of(self._function_lark(writer, name, schema) for name, schema in functions.items())
        more = "" if single else f"({writer.literal(self._gap + _OPENER)} {call})*"
        return writer.rule(f"{call} {more}")

    def _function_lark(self, writer: LarkWriter, name: str, schema: Schema) -> str:
        if (elements := self._elements.lark(writer, schema)) is None:
            # Hermes's form has the same opener, and can express any schema.
            return f"{HERMES.object_lark(writer, name, schema)} {writer.literal(_CLOSER)}"
        return f"{as_json(name + self._gap)} {elements} {writer.literal(_CLOSER)}"


GLM_4_5, GLM_4_7 = GlmCalls("\n"), GlmCalls("")


def _stream_text(cursor: Cursor, emit: Callable[[str], None]) -> Reading[bool]:
    """Returns whether the value is complete. A tag is part of the value unless the call goes on after it.

    A value whose closing tag the model forgets ends with its call.
    """
    while end := (yield from cursor.stream((_VALUE_END, _CLOSER), emit)):
        cursor.cut(len(end))
        space = yield from cursor.skip()
        follows = (_KEY, _CLOSER) if end == _VALUE_END else (_OPENER,)
        if (yield from cursor.peek(*follows)) or any(tag.startswith(cursor.text) for tag in follows):
            cursor.unread("" if end == _VALUE_END else end + space)
            return True
        emit(end)
        cursor.unread(space)
    return False
