"""Splits a chat's text, as it comes, into reasoning, content and tool calls.

The parts do not depend on how the text is cut up, so a stream and a whole answer agree.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import msgspec

from hotseat_engine.front.outputs.parsers.json_format import CLOSER, CallFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)+")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_BETWEEN_CALLS = " \t\r\n[],;"


@dataclass(frozen=True)
class Part:
    # A call is its name, and then its arguments in any number of parts.
    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str


@dataclass(frozen=True)
class Expected:
    thoughts: tuple[str, str] | None = None
    # The prompt has opened the reasoning already.
    thinking: bool = False
    calls: CallFormat | None = None
    # The functions that it may call, and whether only one call is wanted.
    names: frozenset[str] = frozenset()
    single_call: bool = False

    @property
    def markers(self) -> list[str]:
        """They must reach the text even where they are special tokens."""
        return [*(self.thoughts or ()), *((*self.calls.openers, CLOSER) if self.calls else ())]


class Reply:
    def __init__(self, expected: Expected) -> None:
        # The one call that was wanted is whole.
        self.done = False
        self._expected = expected
        self._called = False
        self._openers = expected.calls.openers if expected.calls else ()
        self._text = ""
        self._parts: list[Part] = []
        # Each state takes what it can of `_text`, and returns whether the next has more to do.
        self._state: Callable[[bool], bool] = self._before_thoughts if expected.thinking else self._opening
        # What was passed over on the way to an object, which is content should that be no call.
        self._skipped = ""
        self._scan = _Scan()

    @property
    def in_call(self) -> bool:
        return self._state == self._arguments

    def push(self, text: str, *, last: bool) -> list[Part]:
        self._text += text
        while not self.done and self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _opening(self, last: bool) -> bool:
        if thoughts := self._expected.thoughts:
            start = self._text.lstrip()
            if start.startswith(thoughts[0]):
                return self._go(self._before_thoughts, start.removeprefix(thoughts[0]))
            if thoughts[0].startswith(start) and not last:
                return False
        return self._go(self._before_answer, self._text)

    def _before_thoughts(self, last: bool) -> bool:
        return bool(self._text.strip()) and self._go(self._thoughts, self._text.lstrip())

    def _thoughts(self, last: bool) -> bool:
        closer = self._until("reasoning", (self._expected.thoughts or ("", ""))[1:], last)
        return closer is not None and self._go(self._after_thoughts, self._text.lstrip().removeprefix(closer))

    def _after_thoughts(self, last: bool) -> bool:
        return bool(self._text.strip()) and self._go(self._before_answer, self._text.lstrip())

    def _before_answer(self, last: bool) -> bool:
        bare = self._expected.calls is not None and self._expected.calls.bare
        if bare and not self._text.strip() and not last:
            return False
        return self._go(
            self._between if bare and self._text.lstrip().startswith("{") else self._content, self._text
        )

    def _content(self, last: bool) -> bool:
        if not self._openers:
            self._emit("content", self._text)
            self._text = ""
            return False
        opener = self._until("content", self._openers, last)
        return opener is not None and self._go(self._between, self._text)

    def _between(self, last: bool) -> bool:
        markers = (*self._openers, CLOSER)
        rest = self._text.lstrip(_BETWEEN_CALLS)
        while marker := next((marker for marker in markers if rest.startswith(marker.lstrip("["))), None):
            rest = rest.removeprefix(marker.lstrip("[")).lstrip(_BETWEEN_CALLS)
        if not last and any(marker.lstrip("[").startswith(rest) for marker in markers):
            return False
        self._skipped = self._text[: len(self._text) - len(rest)]
        if rest.startswith("{"):
            self._scan = _Scan()
            return self._go(self._object, rest)
        # After a call that is its format's closing, but for a bracket that opens the text.
        closing = len(self._skipped.rstrip("[")) if self._called else 0
        self._emit("content", self._skipped[closing:])
        return self._go(self._content, rest)

    def _object(self, last: bool) -> bool:
        """Waits for a call's name. In the usual order of keys, its arguments can then be streamed."""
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
            self._emit("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))
            return self._end_call(rest)
        self._emit("content", self._skipped + whole)
        return self._go(self._content, rest)

    def _arguments(self, last: bool) -> bool:
        end = self._scan.end(self._text)
        self._emit("arguments", self._text[:end])
        if end is None:
            self._text, self._scan.at = "", 0
            return False
        self._scan = _Scan(depth=1)
        return self._go(self._tail, self._text[end:])

    def _tail(self, last: bool) -> bool:
        end = self._scan.end(self._text)
        return end is not None and self._end_call(self._text[end:])

    def _begin(self, name: object) -> bool:
        if not isinstance(name, str) or name not in self._expected.names:
            return False
        self._called = True
        self._emit("name", name)
        return True

    def _end_call(self, rest: str) -> bool:
        self.done = self._expected.single_call
        return self._go(self._between, rest)

    def _until(self, kind: Literal["reasoning", "content"], markers: Iterable[str], last: bool) -> str | None:
        """Emits the text up to a marker, which it returns. It holds back what may lead up to one."""
        text, markers = self._text, list(markers)
        at, marker = min(
            ((text.find(each), each) for each in markers if each in text), default=(len(text), None)
        )
        if marker is None and not last:
            begun = (
                len(text) - n for each in markers for n in range(1, len(each)) if text.endswith(each[:n])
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

    def _emit(self, kind: Literal["reasoning", "content", "name", "arguments"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))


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
