"""Reads a text that is still being written.

A parser is a generator over a `Cursor`, and yields whenever the text so far cannot answer its question. So it
reads like a parser of a whole text, and its result cannot depend on how the text is cut up.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
# A step of a parser, which may wait for more text before it has its result.
Reading = Generator[None, None, T]

SPACE = " \t\r\n"
_AROUND_NAME = SPACE + "\"'"


class Cursor:
    """Owns the text that has come and has not been read."""

    def __init__(self) -> None:
        self.text = ""
        # Whether no more text will come.
        self.ended = False
        # Whether the text has come to a stop, and has not been cut off for its length.
        self.stopped = False

    def more(self) -> Reading[bool]:
        """Whether any text is left."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def peek(self, *literals: str) -> Reading[str | None]:
        """The first of the literals with which the text goes on, if any."""
        for literal in literals:
            while not self.ended and len(self.text) < len(literal) and literal.startswith(self.text):
                yield
            if self.text.startswith(literal):
                return literal
        return None

    def take(self, *literals: str) -> Reading[str | None]:
        """Like `peek`, and reads the literal."""
        if literal := (yield from self.peek(*literals)):
            self.cut(len(literal))
        return literal

    def take_name(self, before: str, names: Iterable[str], ends: tuple[str, ...]) -> Reading[str | None]:
        """Reads `before` and a name, up to one of the ends, or else reads nothing.

        The name may have white space or quotes around it.
        """
        if before and not (yield from self.take(before)):
            return None
        before += yield from self.skip(_AROUND_NAME)
        for name in names:
            if (read := (yield from self.take(name.lstrip(_AROUND_NAME)))) is not None:
                read += yield from self.skip(_AROUND_NAME)
                if (yield from self.peek(*ends)):
                    return name
                self.unread(read)
        self.unread(before)
        return None

    def skip(self, characters: str = SPACE) -> Reading[str]:
        """Reads a run of these characters, and returns it."""
        skipped = ""
        while True:
            skipped += self.cut(len(self.text) - len(self.text.lstrip(characters)))
            if self.text or self.ended:
                return skipped
            yield

    def stream(
        self, markers: tuple[str, ...], emit: Callable[[str], None], *, trim: bool = False
    ) -> Reading[str | None]:
        """Emits the text up to a marker, which it returns and leaves unread. It returns None at the end.

        With `trim`, the white space before the marker stays unread too.
        """
        whole, begun = _patterns(markers)
        while True:
            found = (whole if self.ended else begun).search(self.text)
            length = found.start() if found else len(self.text)
            if trim and markers and (found or not self.ended):
                length = len(self.text[:length].rstrip(SPACE))
            if length:
                emit(self.cut(length))
            if found and found[0] in markers:
                return found[0]
            if self.ended:
                return None
            yield

    def until(self, *markers: str) -> Reading[str]:
        """Reads the text up to a marker or the end, and returns it."""
        pieces: list[str] = []
        yield from self.stream(markers, pieces.append)
        return "".join(pieces)

    def cut(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def unread(self, text: str) -> None:
        self.text = text + self.text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern finds a whole marker. The other also finds the start of one at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = {re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))}
    return re.compile(whole), re.compile("|".join([whole, *starts]))
