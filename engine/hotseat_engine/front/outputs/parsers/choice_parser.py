"""What the parsers of all chats share: they take text, and collect the events that a reading of it makes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from hotseat_engine.front.outputs.events import Event, ToolArguments, ToolCall
from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.json_calls import closing
from hotseat_engine.front.outputs.parsers.schema import Schema
from hotseat_engine.front.requests.request import ToolUse


class ChoiceParser(ABC):
    """The `OutputParser` of one choice, and the `CallSink` of its calls. `_read` is the whole of a reply."""

    def __init__(self, tool_use: ToolUse | None, functions: Mapping[str, Schema]) -> None:
        self.done = self.calls_complete = False
        self.functions = functions
        self._single = bool(tool_use and tool_use.single)
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._calls = 0
        self._arguments: list[str] = []
        self._reading = self._read()

    def push(self, text: str, *, last: bool, stopped: bool = False) -> list[Event]:
        self._cursor.text += text
        self._cursor.ended, self._cursor.stopped = last, stopped
        next(self._reading, None)
        if stopped and self._calls and not self.calls_complete:
            self._close_call()
        events, self._events = self._events, []
        return events

    def begin(self, name: str) -> None:
        self._events.append(ToolCall(self._calls, name))
        self._calls += 1
        self._arguments = []
        self.calls_complete = False

    def arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._events.append(ToolArguments(self._calls - 1, text))

    def end(self) -> None:
        self.calls_complete = True
        self.done = self._single

    def _close_call(self) -> None:
        """Makes JSON of the arguments. If they stop inside a string, the call still counts as cut off."""
        if (rest := closing("".join(self._arguments))) is not None:
            self.arguments(rest)
            if '"' not in rest:
                self.end()

    @abstractmethod
    def _read(self) -> Reading[None]: ...
