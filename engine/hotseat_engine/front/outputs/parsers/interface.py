"""The protocols behind which a model's way of writing reasoning and tool calls is hidden.

A model has one `ChatFormat`, which gives each request a `ReplyFormat`, which gives each choice an
`OutputParser`. A new way of writing implements the three, and `prepare.py` picks it.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from hotseat_engine.front.outputs.events import Event, Text
from hotseat_engine.front.requests.request import Function, ToolUse

# Gives the id of a marker such as `<think>`, if the vocabulary has it as a token of its own.
MarkerId = Callable[[str], int | None]


class OutputParser(Protocol):
    """Splits the text of one choice, as it comes, into reasoning, text and tool calls.

    The result must not depend on how the text is cut up, so that a stream and a whole response agree.
    """

    def push(self, text: str, *, last: bool) -> Sequence[Event]:
        """The events that are now certain. With `last`, it holds nothing back."""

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
        """The Lark grammar of a whole reply.

        It refers to the arguments of the function at index `i` as `@arguments_i`. If `structured`, a reply
        that is not a call is `@answer`.
        """


class ChatFormat(Protocol):
    """How one model is told about tools, and how it replies."""

    def for_template(
        self, messages: list[dict[str, Any]], tools: list[Function]
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the variables with which the chat template shows the tools and earlier calls."""

    def reply_format(self, prompt: str, tool_use: ToolUse | None) -> ReplyFormat:
        """What may follow this rendered prompt."""


class PlainText:
    """The continuation of a raw prompt, which is all text. It has no state, so it is its own parser."""

    markers = ()
    done = calls_complete = False

    def parser(self) -> OutputParser:
        return self

    def push(self, text: str, *, last: bool) -> Sequence[Event]:
        return (Text(text),) if text else ()

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        return "start: @answer"
