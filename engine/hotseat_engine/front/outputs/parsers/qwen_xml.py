"""The tool calls of Qwen3-Coder and its successors, in which each argument is an element with unquoted text.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Callable, Mapping, Sequence

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.elements import Elements
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.json_calls import HERMES, stream_arguments
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Schema

_FUNCTION, _PARAMETER, _PARAMETER_END = "<function=", "<parameter=", "</parameter>"
_CALL_ENDS = ("</function>", "</tool_call>")
_TAGS = (_PARAMETER, _PARAMETER_END, *_CALL_ENDS)
_ELEMENTS = Elements(_PARAMETER, ">\n", f"\n{_PARAMETER_END}\n", _TAGS)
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
                yield from _ELEMENTS.read_value(
                    cursor, sink, sink.functions[function].member(name), _stream_text
                )
                separator = ", "
        if tag:
            sink.arguments("}")
            sink.end()
        return None

    def written(self, calls: Sequence[Call]) -> str:
        return "\n".join(
            f"<tool_call>\n{_FUNCTION}{name}>\n{_ELEMENTS.written(arguments)}</function>\n</tool_call>"
            for name, arguments in calls
        )

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        call = writer.any_of(_function_lark(writer, name, schema) for name, schema in functions.items())
        more = "" if single else f"({writer.literal(HERMES.between)} {call})*"
        return writer.rule(rf'"\n" {call} {more} {writer.literal(HERMES.after)}')


QWEN_XML = QwenXmlCalls()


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


def _function_lark(writer: LarkWriter, name: str, schema: Schema) -> str:
    if (elements := _ELEMENTS.lark(writer, schema)) is None:
        # The models know Hermes's form too, which can express any schema.
        return HERMES.object_lark(writer, name, schema)
    head = as_json(f"{_FUNCTION}{name}>\n")
    return f'{head} {elements} "</function>"'
