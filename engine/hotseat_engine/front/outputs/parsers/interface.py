"""The protocols behind which a model's way of writing reasoning and tool calls is hidden.

Each request has a `ReplyFormat`, which gives each choice an `OutputParser`. The rest of the front uses only
those two. Most models differ only in how they write a call, which is a `CallFormat`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from hotseat_engine.front.outputs.events import Event, Text
from hotseat_engine.front.outputs.parsers.cursor import Cursor, Reading
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, MarkerId
from hotseat_engine.front.outputs.parsers.schema import Schema
from hotseat_engine.front.requests.request import ToolUse

# A function's name, and the arguments with which it is called.
Call = tuple[str, dict[str, Any]]


class OutputParser(Protocol):
    """Splits the text of one choice, as it comes, into reasoning, text and tool calls.

    The result must not depend on how the text is cut up, so that a stream and a whole response agree.
    """

    def push(self, text: str, *, last: bool, stopped: bool = False) -> Sequence[Event]:
        """The events that are now certain. With `last`, it holds nothing back. It may raise a `Refusal`.

        `stopped` says that the last text ends by a stop, and not for its length.
        """

    @property
    def done(self) -> bool:
        """Whether the only call that was wanted is complete, which ends the choice."""

    @property
    def calls_complete(self) -> bool:
        """Whether there has been a call, and the text does not end inside a call's arguments."""


class ReplyFormat(Protocol):
    """What the replies to one request may contain."""

    @property
    def markers(self) -> Collection[str]:
        """The strings that the parser must see, even if they are special tokens."""

    def parser(self) -> OutputParser: ...

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        """The Lark grammar of a whole reply. If `structured`, a reply that is not a call is `@answer`."""


class CallSink(Protocol):
    """Takes the calls that a `CallFormat` reads."""

    @property
    def functions(self) -> Mapping[str, Schema]:
        """The functions that may be called, with the schemas of their arguments."""

    def begin(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """Takes more of the arguments, as JSON."""

    def end(self) -> None:
        """Says that the arguments are complete."""


class CallWriter(Protocol):
    def written(self, calls: Sequence[Call]) -> str:
        """The calls as the model would have written them."""


class CallFormat(CallWriter, Protocol):
    """One way of writing tool calls: how to read it, how to write it, and its grammar."""

    @property
    def openers(self) -> tuple[str, ...]:
        """The markers at which calls begin."""

    @property
    def wrappers(self) -> tuple[str, ...]:
        """The markers around a call that say nothing, and that are skipped before `read`."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Every string of the format that may be a token of its own."""

    @property
    def bare(self) -> bool:
        """Whether a reply that begins with a JSON object may be a call, even without an opener."""

    def read(self, cursor: Cursor, sink: CallSink) -> Reading[str | None]:
        """Reads one call. If there is none here, it returns the text that it read to find that out."""

    def lark(self, writer: LarkWriter, functions: Mapping[str, Schema], *, single: bool) -> str:
        """The grammar of one call or several, from after the first opener."""


class PlainText:
    """The continuation of a raw prompt, which is all text. It has no state, so it is its own parser."""

    markers = ()
    done = calls_complete = False

    def parser(self) -> OutputParser:
        return self

    def push(self, text: str, *, last: bool, stopped: bool = False) -> Sequence[Event]:
        return (Text(text),) if text else ()

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        return "start: @answer"
