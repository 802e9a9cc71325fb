"""Parses a reply in which markers set the reasoning and the tool calls apart from the content."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hotseat_engine.front.outputs.events import Reasoning, Text
from hotseat_engine.front.outputs.parsers.choice_parser import ChoiceParser
from hotseat_engine.front.outputs.parsers.cursor import SPACE, Reading
from hotseat_engine.front.outputs.parsers.interface import CallFormat
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, MarkerId
from hotseat_engine.front.outputs.parsers.reasoning import ReasoningFormat
from hotseat_engine.front.outputs.parsers.schema import Schema, held_by_grammar, schemas_of
from hotseat_engine.front.requests.request import ToolUse
from hotseat_shared.http.refusal import Refusal

_BETWEEN_CALLS = SPACE + "[],;"
_PYTHONIC = "pythonic (a call written as Python)"


def unparsable(format_name: str) -> Refusal:
    return Refusal(
        400,
        f"this model writes tool calls in a format that the engine cannot parse: {format_name}. Send no "
        "tools, or serve the model with a --chat-template and a --tool-call-parser for one that it can.",
        param="tools",
        code="unsupported",
    )


@dataclass(frozen=True)
class MarkedReply:
    """The `ReplyFormat` of a chat. It reads calls in any of its formats, and its grammar allows the first."""

    reasoning: tuple[ReasoningFormat, ...] = ()
    # The reasoning that the prompt has opened, and whether the prompt has closed one so that there is none.
    opened: ReasoningFormat | None = None
    closed: bool = False
    # Whether the model begins with a line break that is no part of its reply, as GLM-4.5 does.
    line_break: bool = False
    calls: tuple[CallFormat, ...] = ()
    tool_use: ToolUse | None = None
    # Maps a marker that opens a call which cannot be parsed to the name of its format.
    foreign: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def markers(self) -> list[str]:
        formats: list[ReasoningFormat | CallFormat] = [*self.reasoning, *self.calls]
        return [*(marker for each in formats for marker in each.markers), *self.foreign]

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(opener for each in self.calls for opener in each.openers))

    @cached_property
    def functions(self) -> dict[str, Schema]:
        return schemas_of(self.tool_use)

    def parser(self) -> "ReplyParser":
        return ReplyParser(self)

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        writer = LarkWriter(marker_id, self.markers)
        answers = self._calls_lark(writer, tool_use, text=not structured) if tool_use else []
        if structured:
            answers.append("@answer")
        opening = r'"\n"?' if self.line_break else ""
        return writer.grammar(f"{opening} {self._reasoning_lark(writer)} ({' | '.join(answers)})")

    def _reasoning_lark(self, writer: LarkWriter) -> str:
        """Optional reasoning, or the rest of the reasoning that the prompt has opened."""

        def rest(format: ReasoningFormat) -> str:
            return rf"{writer.through(format.closer)} /[ \n]{{1,2}}/?"

        if self.opened:
            return rest(self.opened)
        if self.closed or not self.reasoning:
            return ""
        openings = (f"{writer.literal(each.opener)} {rest(each)}" for each in self.reasoning)
        return f"{writer.any_of(openings)}?"

    def _calls_lark(self, writer: LarkWriter, tool_use: ToolUse, *, text: bool) -> list[str]:
        format = self.calls[0]
        calls = format.lark(writer, held_by_grammar(self.functions), single=tool_use.single)
        if tool_use.required or not text:
            return [calls if format.bare else f"{writer.literal(format.openers[0])} {calls}"]
        # Free text may not spell an opener, which would be parsed as a call that no grammar has held.
        free = writer.text(self.openers)
        if format.bare:
            return [writer.terminal(rf"{free} & /\s*[^{{\s](.|\n)*/"), calls]
        return [
            free,
            *(f"{writer.through(each, free)} {calls}" for each in format.openers if each in format.wrappers),
        ]


class ReplyParser(ChoiceParser):
    """Reads any reasoning, and then the content and the calls."""

    def __init__(self, format: MarkedReply) -> None:
        super().__init__(format.tool_use, format.functions)
        self._format = format
        # Whether the text is still reasoning, which only a call will end.
        self._unclosed = False

    def begin(self, name: str) -> None:
        super().begin(name)
        self._unclosed = False

    def _text(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text) if self._unclosed else Text(text))

    def _reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _read(self) -> Reading[None]:
        format, cursor = self._format, self._cursor
        if format.line_break:
            yield from cursor.take("\n")
        answer_ends = yield from self._read_opening()
        if format.calls and format.calls[0].bare:
            if (yield from self._after_space(*(f"[{name}(" for name in self.functions))):
                raise unparsable(_PYTHONIC)
            if (yield from self._after_space("{")):
                yield from self._read_calls()
        # A channel's markers are never content, so it may open again anywhere.
        channels = {marker: each for each in format.reasoning if each.channel for marker in each.markers}
        markers = (*format.openers, *format.foreign, *channels, *answer_ends)
        while not self.done and (marker := (yield from cursor.stream(markers, self._text, trim=True))):
            if marker in format.openers:
                yield from self._read_calls()
                continue
            if marker in format.foreign:
                raise unparsable(format.foreign[marker])
            space = yield from cursor.skip()
            cursor.cut(len(marker))
            if marker in channels:
                self._text(space)
                if marker == channels[marker].opener:
                    yield from self._read_reasoning(channels[marker], opening=True)
            else:
                after = yield from cursor.skip()
                if cursor.text and not (yield from cursor.peek(*format.openers)):
                    self._text(space + marker)
                    cursor.unread(after)

    def _read_opening(self) -> Reading[tuple[str, ...]]:
        """Reads any reasoning with which the reply begins. Returns the marker that will end the answer."""
        formats, cursor = {each.opener: each for each in reversed(self._format.reasoning)}, self._cursor
        if reasoning := self._format.opened:
            yield from self._read_reasoning(reasoning, opening=False)
        elif formats and (opener := (yield from self._after_space(*formats))):
            yield from cursor.skip()
            cursor.cut(len(opener))
            yield from self._read_reasoning(reasoning := formats[opener], opening=True)
        if reasoning and reasoning.answer and (yield from cursor.take(reasoning.answer[0])):
            yield from cursor.skip()
            return reasoning.answer[1:]
        return ()

    def _read_reasoning(self, format: ReasoningFormat, *, opening: bool) -> Reading[None]:
        cursor = self._cursor
        if opening and format.channel:
            yield from cursor.take(format.channel)
        yield from cursor.skip()
        marker = yield from cursor.stream((format.closer, *self._format.openers), self._reasoning, trim=True)
        if marker and marker != format.closer:
            # This is a call if the reply stops with its reasoning unclosed. Until then, it may be a draft.
            held: list[str] = []
            marker = yield from cursor.stream((format.closer,), held.append, trim=True)
            if not marker and cursor.stopped:
                self._unclosed = True
                cursor.unread("".join(held))
            else:
                self._reasoning("".join(held))
        if marker:
            yield from cursor.skip()
            cursor.cut(len(format.closer))
            yield from cursor.skip()

    def _read_calls(self) -> Reading[None]:
        """Reads calls for as long as they follow each other. What proves to be no call is content."""
        follows_call = False
        while not self.done:
            skipped = yield from self._skip_wrappers()
            other = yield from self._read_call()
            if other is None:
                follows_call = True
                continue
            # Llama's opener is followed either by JSON or by Python.
            tagged = any(each.bare and each.openers[0] in skipped for each in self._format.calls)
            if tagged and not other and self._cursor.text:
                raise unparsable(_PYTHONIC)
            if follows_call:
                # The skipped text closes the last call, up to an opener or a bracket of what follows.
                begun = [skipped.index(each) for each in self._format.openers if each in skipped]
                more = other or self._cursor.text
                skipped = skipped[min(begun if more else [], default=len(skipped.rstrip("["))) :]
            self._text(skipped + (other or (yield from self._cursor.take(*self._format.openers)) or ""))
            return

    def _read_call(self) -> Reading[str | None]:
        for format in self._format.calls:
            if (other := (yield from format.read(self._cursor, self))) != "":
                return other
        return ""

    def _skip_wrappers(self) -> Reading[str]:
        wrappers = [wrapper for each in self._format.calls for wrapper in each.wrappers]
        skipped = ""
        while piece := (yield from self._cursor.take(*wrappers, *_BETWEEN_CALLS)):
            skipped += piece
        return skipped

    def _after_space(self, *literals: str) -> Reading[str | None]:
        """Peeks past white space."""
        space = yield from self._cursor.skip()
        literal = yield from self._cursor.peek(*literals)
        self._cursor.unread(space)
        return literal
