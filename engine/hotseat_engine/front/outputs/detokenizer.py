"""Turns tokens into text that is safe to stream."""

from collections.abc import Collection

from hotseat_engine.front.tokenizer import Tokenizer

# The tokenizer needs this many earlier tokens to know whether the next one begins with a space.
_CONTEXT = 4
# After this many tokens that each end inside a character, the bytes are given up as invalid.
_LONGEST_CHARACTER = 32


class Detokenizer:
    """Decodes one choice's tokens as they come, and finds its stop strings.

    It holds back an incomplete character, and text that may turn out to begin a stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: list[int],
        stops: list[str],
        *,
        hidden: Collection[int] = (),
        with_stop: bool = False,
    ) -> None:
        """`before` is the tokens whose text it continues. Tokens in `hidden` give no text."""
        # The stop string that ended the text, once one has.
        self.stopped: str | None = None
        # How many characters the last token brought, held back or not.
        self.last_length = 0
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._stops = stops
        self._with_stop = with_stop
        # With byte tokens, a context that begins inside a character would spoil the bytes after it too.
        shown = [token for token in before[-8 * _CONTEXT :] if token not in hidden]
        contexts = [shown[-length:] for length in range(_CONTEXT, _CONTEXT + 4)]
        self._read = next((each for each in contexts if "\ufffd" not in tokenizer.decode(each)), [])
        self._unread: list[int] = []
        self._held = ""

    def push(self, token: int | None, *, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. With `last`, it holds nothing back."""
        if token is not None and token not in self._hidden:
            self._unread.append(token)
        old, new = len(self._held), self._decode(last)
        text, self.last_length = self._held + new, len(new)
        if not self._stops:
            return new
        # Only a stop string that ends in the new text counts. An earlier one came before `min_tokens`.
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
