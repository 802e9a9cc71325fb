"""Parses a reply whose reasoning lies between markers, and whose tool calls are JSON objects."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from hotseat_engine.front.outputs.events import Event, Reasoning, Text, ToolArguments, ToolCall
from hotseat_engine.front.outputs.parsers.interface import MarkerId
from hotseat_engine.front.outputs.parsers.json_syntax import CALL_CLOSER, CallSyntax, LarkWriter
from hotseat_engine.front.requests.request import ToolUse

# The start of a call, up to the brace that opens its arguments.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_BETWEEN_CALLS = " \t\r\n[],;"


@dataclass(frozen=True)
class JsonReplyFormat:
    """The `ReplyFormat` that `JsonChatFormat` gives a request."""

    # The markers that open and close the reasoning, if the reply may have any.
    reasoning: tuple[str, str] | None = None
    # Whether the prompt has opened the reasoning already.
    thinking: bool = False
    calls: CallSyntax | None = None
    # The functions that may be called, and whether only one call is wanted.
    names: frozenset[str] = frozenset()
    single_call: bool = False

    @property
    def markers(self) -> list[str]:
        return [*(self.reasoning or ()), *((*self.calls.openers, CALL_CLOSER) if self.calls else ())]

    def parser(self) -> "JsonParser":
        return JsonParser(self)

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        writer, answers = LarkWriter(marker_id), []
        if tool_use and self.calls:
            calls = writer.calls(tool_use, self.calls)
            answers = [calls] if tool_use.required or structured else writer.text_or(calls, self.calls)
        if structured:
            answers.append("@answer")
        reasoning = writer.reasoning(*self.reasoning, opened=self.thinking) if self.reasoning else ""
        return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *writer.rules])


class JsonParser:
    """The `OutputParser` of one choice. It owns the text that it cannot classify yet.

    It is a state machine with a method for each state, in the order of a reply: reasoning, content, and then
    calls. A state consumes what it can of `_text`, and returns whether it has moved on to another state.
    """

    def __init__(self, format: JsonReplyFormat) -> None:
        self.done = False
        self._format = format
        self._calls = 0
        self._openers = format.calls.openers if format.calls else ()
        self._text = ""
        self._events: list[Event] = []
        self._state: Callable[[bool], bool] = self._before_reasoning if format.thinking else self._opening
        # The markers and separators before the current object. They are content if it proves to be no call.
        self._skipped = ""
        self._scan = _Scan()

    @property
    def calls_complete(self) -> bool:
        return self._calls > 0 and self._state != self._arguments

    def push(self, text: str, *, last: bool) -> list[Event]:
        self._text += text
        while not self.done and self._state(last):
            pass
        events, self._events = self._events, []
        return events

    def _opening(self, last: bool) -> bool:
        if markers := self._format.reasoning:
            start = self._text.lstrip()
            if start.startswith(markers[0]):
                return self._go(self._before_reasoning, start.removeprefix(markers[0]))
            if markers[0].startswith(start) and not last:
                return False
        return self._go(self._before_answer, self._text)

    def _before_reasoning(self, last: bool) -> bool:
        return bool(self._text.strip()) and self._go(self._reasoning, self._text.lstrip())

    def _reasoning(self, last: bool) -> bool:
        closer = self._until(Reasoning, (self._format.reasoning or ("", ""))[1:], last)
        return closer is not None and self._go(
            self._after_reasoning, self._text.lstrip().removeprefix(closer)
        )

    def _after_reasoning(self, last: bool) -> bool:
        return bool(self._text.strip()) and self._go(self._before_answer, self._text.lstrip())

    def _before_answer(self, last: bool) -> bool:
        bare = self._format.calls is not None and self._format.calls.bare
        if bare and not self._text.strip() and not last:
            return False
        return self._go(
            self._between if bare and self._text.lstrip().startswith("{") else self._content, self._text
        )

    def _content(self, last: bool) -> bool:
        if not self._openers:
            self._emit(Text, self._text)
            self._text = ""
            return False
        opener = self._until(Text, self._openers, last)
        return opener is not None and self._go(self._between, self._text)

    def _between(self, last: bool) -> bool:
        """Skips the markers and separators that come before a call, or after one."""
        markers = (*self._openers, CALL_CLOSER)
        rest = self._text.lstrip(_BETWEEN_CALLS)
        while marker := next((marker for marker in markers if rest.startswith(marker.lstrip("["))), None):
            rest = rest.removeprefix(marker.lstrip("[")).lstrip(_BETWEEN_CALLS)
        if not last and any(marker.lstrip("[").startswith(rest) for marker in markers):
            return False
        self._skipped = self._text[: len(self._text) - len(rest)]
        if rest.startswith("{"):
            self._scan = _Scan()
            return self._go(self._object, rest)
        # After a call, the skipped text closes that call. Only a trailing bracket belongs to the content.
        closing = len(self._skipped.rstrip("[")) if self._calls else 0
        self._emit(Text, self._skipped[closing:])
        return self._go(self._content, rest)

    def _object(self, last: bool) -> bool:
        """Reads an object that may be a call. If its name comes first, its arguments are streamed."""
        head = _HEAD.match(self._text)
        if head and self._begin(_decoded(head[1])):
            self._scan = _Scan()
            return self._go(self._arguments, self._text[head.end() - 1 :])
        end = self._scan.end(self._text)
        if end is None and not last:
            return False
        whole, rest = self._text[:end], self._text[end:] if end else ""
        call = _decoded(whole)
        if isinstance(call, dict) and self._begin(call.get("name")):
            arguments = call.get("arguments", call.get("parameters")) or {}
            self._emit_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
            return self._end_call(rest)
        self._emit(Text, self._skipped + whole)
        return self._go(self._content, rest)

    def _arguments(self, last: bool) -> bool:
        end = self._scan.end(self._text)
        self._emit_arguments(self._text[:end])
        if end is None:
            self._text, self._scan.at = "", 0
            return False
        self._scan = _Scan(depth=1)
        return self._go(self._tail, self._text[end:])

    def _tail(self, last: bool) -> bool:
        """Skips the rest of a call's object, after its arguments."""
        end = self._scan.end(self._text)
        return end is not None and self._end_call(self._text[end:])

    def _begin(self, name: object) -> bool:
        if not isinstance(name, str) or name not in self._format.names:
            return False
        self._events.append(ToolCall(self._calls, name))
        self._calls += 1
        return True

    def _end_call(self, rest: str) -> bool:
        self.done = self._format.single_call
        return self._go(self._between, rest)

    def _until(self, kind: type[Text | Reasoning], markers: Iterable[str], last: bool) -> str | None:
        """Emits the text up to a marker, which it returns. Holds back what may begin a marker."""
        text, markers = self._text, list(markers)
        found = [(text.find(marker), marker) for marker in markers if marker in text]
        at, marker = min(found, default=(len(text), None))
        if marker is None and not last:
            begun = (
                len(text) - n for whole in markers for n in range(1, len(whole)) if text.endswith(whole[:n])
            )
            at = min(begun, default=at)
        if marker or not last:
            at = len(text[:at].rstrip())
        self._emit(kind, text[:at])
        self._text = text[at:]
        return marker

    def _go(self, state: Callable[[bool], bool], text: str) -> bool:
        self._state, self._text = state, text
        return True

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        if text:
            self._events.append(kind(text))

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._events.append(ToolArguments(self._calls - 1, text))


@dataclass
class _Scan:
    """Finds the end of a JSON object in a text that grows."""

    depth: int = 0
    at: int = 0
    quoted: bool = False
    escaped: bool = False

    def end(self, text: str) -> int | None:
        for character in text[self.at :]:
            self.at += 1
            if self.escaped or (self.quoted and character == "\\"):
                self.escaped = not self.escaped
            elif character == '"':
                self.quoted = not self.quoted
            elif not self.quoted and character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return self.at
        return None


def _decoded(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None
