"""Turns tokens into text that is safe to stream."""

from collections.abc import Collection

from hotseat_engine.front.tokenizer import Tokenizer

# Enough earlier tokens for a decoder to know whether the next begins with a space.
_CONTEXT = 4
# After this many tokens that each end inside a character, the bytes are taken to be no text.
_LONGEST_CHARACTER = 32


class TextStream:
    """It holds back half a character, and what may be a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: list[int],
        stops: list[str],
        *,
        hidden: Collection[int] = (),
        with_stop: bool = False,
    ) -> None:
        """`before` is the tokens whose text it continues. Those in `hidden` have no text."""
        self.hidden = hidden
        # The stop string that it has met.
        self.stopped: str | None = None
        # How many characters the last token brought, held back or not.
        self.last_length = 0
        self._tokenizer = tokenizer
        self._stops = stops
        self._with_stop = with_stop
        # With byte tokens, a context that begins inside a character would spoil the bytes after it too.
        shown = [token for token in before[-8 * _CONTEXT :] if token not in hidden]
        contexts = [shown[-length:] for length in range(_CONTEXT, _CONTEXT + 4)]
        self._read = next((each for each in contexts if "\ufffd" not in tokenizer.decode(each)), [])
        self._unread: list[int] = []
        self._held = ""

    def push(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        if token is not None and token not in self.hidden:
            self._unread.append(token)
        old, new = len(self._held), self._decode(last)
        text, self.last_length = self._held + new, len(new)
        if not self._stops:
            return new
        # One that was whole before it was allowed to stop does not count later.
        found = [(text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops if may_stop]
        if met := [each for each in found if each[0] >= 0]:
            at, self.stopped = min(met)
            return text[: at + len(self.stopped) * self._with_stop]
        keep = len(text) if last else self._safe_length(text)
        self._held = text[keep:]
        return text[:keep]

    def _decode(self, last: bool) -> str:
        text = self._tokenizer.decode(self._read + self._unread)
        if text.endswith("\ufffd") and not last and len(self._unread) < _LONGEST_CHARACTER:
            return ""
        new = text[len(self._tokenizer.decode(self._read)) :]
        if new:
            self._read, self._unread = self._unread, []
        return new

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops))
        for at in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
