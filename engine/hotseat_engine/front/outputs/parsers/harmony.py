"""Harmony, the format of gpt-oss. A reply is a run of messages, each with a header that says what it is.

    <|channel|>analysis<|message|>The user wants the weather.<|end|>
    <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}<|call|>

The channel `analysis` is reasoning. `final` is content, and so is a preamble, which is `commentary` with no
recipient. A message to a function is a call, in whichever channel. The prompt ends with the first start.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hotseat_engine.front.outputs.events import Reasoning, Text
from hotseat_engine.front.outputs.parsers.choice_parser import ChoiceParser
from hotseat_engine.front.outputs.parsers.cursor import Reading
from hotseat_engine.front.outputs.parsers.interface import Call
from hotseat_engine.front.outputs.parsers.json_calls import stream_arguments
from hotseat_engine.front.outputs.parsers.lark import LarkWriter, MarkerId, as_json
from hotseat_engine.front.outputs.parsers.schema import Schema, held_by_grammar, schemas_of
from hotseat_engine.front.requests.request import ToolUse

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
# These end the whole reply, where END ends only a message.
STOPS = ("<|call|>", "<|return|>")
_CONSTRAIN = "<|constrain|>"
_ENDS = (END, *STOPS)
# A model sometimes begins a header without having ended the last message.
_BODY_ENDS = (*_ENDS, START, CHANNEL)
_HEADER_STARTS = (START, CHANNEL, _CONSTRAIN, MESSAGE, "to=")
# A header's fields come in any order.
_FIELD = re.compile(
    r"\s*(?:<\|(?:start|constrain)\|>(?:\s*(?!to=)[\w.]+)?|json\b"
    r"|<\|channel\|>(?:\s*(?!to=)(?P<channel>\w+))?|to=(?P<recipient>[^\s<{]*))"
)


class HarmonyCalls:
    """A `CallWriter`, for a template that does not show calls."""

    def written(self, calls: Sequence[Call]) -> str:
        return f"{END}{START}assistant".join(
            f"{CHANNEL}commentary to=functions.{name} {_CONSTRAIN}json{MESSAGE}{as_json(arguments)}"
            for name, arguments in calls
        )


@dataclass(frozen=True)
class HarmonyReply:
    """The `ReplyFormat` of a chat in Harmony."""

    tool_use: ToolUse | None = None
    # Whether the prompt ends inside the text of a message, which the reply continues.
    continues: bool = False

    markers = (*_BODY_ENDS, _CONSTRAIN, MESSAGE)

    @classmethod
    def after(cls, prompt: str, tool_use: ToolUse | None) -> "HarmonyReply":
        _, header, body = prompt.rpartition(f"{CHANNEL}final{MESSAGE}")
        return cls(tool_use, bool(header) and not any(end in body for end in _BODY_ENDS))

    @cached_property
    def functions(self) -> dict[str, Schema]:
        return schemas_of(self.tool_use)

    def parser(self) -> "HarmonyParser":
        return HarmonyParser(self)

    def lark(self, tool_use: ToolUse | None, marker_id: MarkerId, *, structured: bool) -> str:
        """The grammar leaves out the stop that ends the reply, which is among the model's end tokens."""
        writer = LarkWriter(marker_id, self.markers)
        # Free text may not spell a header, which would be parsed as a call that no grammar has held.
        free, following = writer.text(_BODY_ENDS), writer.literal(f"{START}assistant")
        kind = writer.any_of(map(writer.literal, (" json", f" {_CONSTRAIN}json", f"{_CONSTRAIN}json")))
        body = writer.rule(f"{kind}? {writer.literal(MESSAGE)}")

        def whole(channel: str) -> str:
            return f"{writer.literal(CHANNEL + channel + MESSAGE)} {writer.through(END, free)} {following}"

        def call(name: str, schema: Schema) -> str:
            headers = (f" to=functions.{name}{CHANNEL}commentary", f"{CHANNEL}commentary to=functions.{name}")
            return f"({' | '.join(map(writer.literal, headers))}) {body} {writer.json(schema.standalone())}"

        answer = "@answer" if structured else None if tool_use and tool_use.required else free
        replies = []
        if answer:
            replies.append(
                answer if self.continues else f"{writer.literal(f'{CHANNEL}final')} {body} {answer}"
            )
        if tool_use:
            calls = writer.any_of(call(*each) for each in held_by_grammar(self.functions).items())
            if self.continues:
                replies.append(f"{writer.literal(END)} {following} {calls}")
            else:
                replies.append(f"({whole('commentary')})? {calls}" if answer == free else calls)
        reasoning = "" if self.continues else f"({whole('analysis')})?"
        return writer.grammar(f"{reasoning} ({' | '.join(replies)})")


class HarmonyParser(ChoiceParser):
    """Reads one message after another. Text that has no header is content."""

    def __init__(self, format: HarmonyReply) -> None:
        super().__init__(format.tool_use, format.functions)
        self._continues = format.continues
        self._said: set[type[Reasoning | Text]] = set()

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._continues:
            yield from self._read_text(Text)
        while not self.done and (yield from cursor.more()):
            if (yield from cursor.take(*_ENDS)):
                continue
            if (header := (yield from self._read_header())) is None:
                return
            recipient = header.get("recipient", "")
            names = (recipient.removeprefix("functions."), recipient)
            if function := next((name for name in names if name in self.functions), None):
                yield from self._read_call(function)
            else:
                yield from self._read_text(Reasoning if header.get("channel") == "analysis" else Text)

    def _read_header(self) -> Reading[dict[str, str] | None]:
        """Returns the header's fields, or None if the reply is cut off before the message's text."""
        cursor = self._cursor
        space = yield from cursor.skip()
        if not (yield from cursor.peek(*_HEADER_STARTS)):
            if (
                cursor.ended
                and not cursor.stopped
                and any(each.startswith(cursor.text) for each in _HEADER_STARTS)
            ):
                return None
            cursor.unread(space)
            return {}
        header = yield from cursor.until(MESSAGE, *_ENDS)
        if not (cursor.text or cursor.stopped):
            return None
        fields: dict[str, str] = {}
        at, marked = 0, (yield from cursor.take(MESSAGE))
        # All that comes before the marker is header, so a stray word there hides no field after it.
        find = _FIELD.search if marked else _FIELD.match
        while field := find(header, at):
            fields |= {name: value for name, value in field.groupdict().items() if value}
            at = field.end()
        if not marked:
            # The model has left out the marker, so its text is what follows the fields.
            cursor.unread(header[at:].lstrip())
        return fields

    def _read_call(self, function: str) -> Reading[None]:
        cursor = self._cursor
        self.begin(function)
        yield from cursor.skip()
        if (yield from cursor.peek("{")):
            yield from stream_arguments(cursor, self)
            yield from cursor.until(*_BODY_ENDS)
        elif (yield from cursor.stream(_BODY_ENDS, self.arguments)):
            self._close_call()

    def _read_text(self, kind: type[Reasoning | Text]) -> Reading[None]:
        """A line break sets the text apart from that of an earlier message of its kind."""
        gap = "\n" if kind in self._said else ""

        def emit(text: str) -> None:
            nonlocal gap
            self._events.append(kind(gap + text))
            self._said.add(kind)
            gap = ""

        yield from self._cursor.stream(_BODY_ENDS, emit)
