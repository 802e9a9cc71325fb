"""Mistral's tool calls, in both forms.

The older is `[TOOL_CALLS]` and a JSON list of calls. The newer is `[TOOL_CALLS]name[ARGS]{...}` for each
call, and in some models it has `[CALL_ID]` and an id after the name.
"""

from collections.abc import Mapping, Sequence

from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.interface import Call, CallSink
from hotseat_engine.front.outputs.parsers.json_calls import JsonCalls, stream_arguments
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, as_json
from hotseat_engine.front.outputs.parsers.schema import Schema

_OPENER, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_LIST = JsonCalls((_OPENER,), f"{_OPENER}[", ", ", "]")


class MistralCalls:
    """A `CallFormat`. Its grammar allows both forms, so a model writes the one that it has learned."""

    openers = wrappers = (_OPENER,)
    markers = (_OPENER, _ID, _ARGUMENTS)
    bare = False

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        if not (name := (yield from cursor.take_name("", sink.functions, (_ID, _ARGUMENTS, "{")))):
            return (yield from _LIST.read(cursor, sink))
        sink.begin(name)
        yield from cursor.until("{", _OPENER)
        if (yield from cursor.peek("{")):
            yield from stream_arguments(cursor, sink)
        elif cursor.text:
            sink.arguments("{}")
            sink.end()
        return None

    def written(self, calls: Sequence[Call]) -> str:
        return _LIST.written(calls)

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        middle = writer.rule(f"({writer.literal(_ID)} /[a-zA-Z0-9]{{9}}/)? {writer.literal(_ARGUMENTS)}")
        call = writer.any_of(
            f"{as_json(name)} {middle} {writer.json(schema.standalone())}"
            for name, schema in functions.items()
        )
        more = "" if single else f"({writer.literal(_OPENER)} {call})*"
        # Mistral 7B writes a space before its list.
        return writer.any_of([f'" "? {_LIST.lark(writer, functions, single=single)}', f"{call} {more}"])


MISTRAL = MistralCalls()
