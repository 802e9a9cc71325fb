"""Between text and tokens: the tokenizer, the chat template, and text that is safe to stream."""

from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from hotseat_engine.errors import Unservable
from hotseat_engine.front.refusal import Refusal

# Enough earlier tokens for a decoder to know whether the next begins with a space.
_CONTEXT = 4


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        except Exception as error:
            raise Unservable(
                "InvalidModel", f"cannot load the tokenizer in {folder}: {error}"[:800]
            ) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.end_token: int | None = self._pretrained.eos_token_id

    def encode(self, text: str, *, special: bool) -> list[int]:
        # The batch call lets go of the GIL, so a long prompt does not stall other streams.
        ids: list[int] = self._backend.encode_batch([text], add_special_tokens=special)[0].ids
        return ids

    def decode(self, tokens: list[int], *, skip_special: bool = True) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=skip_special)
        return text

    def render(self, messages: list[dict[str, Any]], settings: dict[str, Any]) -> str:
        """Applies the chat template, which transformers runs in Jinja's sandbox."""
        if not self._pretrained.chat_template:
            raise Refusal(400, "this model has no chat template; use /v1/completions", param="messages")
        try:
            return str(self._pretrained.apply_chat_template(messages, tokenize=False, **settings))
        except Exception as error:
            raise Refusal(
                400, f"the chat template refused the messages: {error}", param="messages"
            ) from error


class TextStream:
    """Turns tokens into text as they come. It holds back half a character, and what may be a stop string."""

    def __init__(self, tokenizer: Tokenizer, before: list[int], stops: list[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        # With byte tokens, a context that begins inside a character would spoil the bytes after it too.
        contexts = [before[-length:] for length in range(_CONTEXT, _CONTEXT + 4)]
        self._read = next((each for each in contexts if "\ufffd" not in tokenizer.decode(each)), [])
        self._unread: list[int] = []
        self._held = ""

    def push(self, token: int | None, *, last: bool) -> str:
        if token is not None:
            self._unread.append(token)
        text = self._held + self._decode(last)
        if found := [at for at in map(text.find, self._stops) if at >= 0]:
            self.stopped = True
            return text[: min(found)]
        keep = len(text) if last else self._safe_length(text)
        self._held = text[keep:]
        return text[:keep]

    def _decode(self, last: bool) -> str:
        text = self._tokenizer.decode(self._read + self._unread)
        if text.endswith("\ufffd") and not last:
            return ""
        new = text[len(self._tokenizer.decode(self._read)) :]
        if new:
            self._read, self._unread = self._unread, []
        return new

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for at in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
