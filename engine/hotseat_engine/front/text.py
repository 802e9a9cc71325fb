"""Between text and tokens: the tokenizer, the chat template, and text that is safe to stream."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers

from hotseat_engine.checkpoint.pretrained import tokenizer_in
from hotseat_engine.errors import Unservable
from hotseat_shared.refusal import Refusal

# Enough earlier tokens for a decoder to know whether the next begins with a space.
_CONTEXT = 4
# After this many tokens that each end inside a character, the bytes are taken to be no text.
_LONGEST_CHARACTER = 32
# A byte-level vocabulary writes each printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    def __init__(self, folder: Path, template: str | None = None) -> None:
        """`template` replaces the model's own chat template."""
        try:
            self._pretrained = tokenizer_in(folder)
            self._backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        except Exception as error:
            raise Unservable(
                "InvalidModel", f"cannot load the tokenizer in {folder}: {error}"[:800]
            ) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.end_token: int | None = self._pretrained.eos_token_id
        self._pretrained.chat_template = template or self._pretrained.chat_template
        added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, each in added.items() if each.special)
        self._added = {each.content: token for token, each in added.items()}
        decoder = self._backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()

    @property
    def template_text(self) -> str:
        return str(self._pretrained.chat_template or "")

    def serialized(self) -> str:
        text: str = self._backend.to_str()
        return text

    def single(self, marker: str) -> int | None:
        """Its id, if it was added to the vocabulary as a token of its own."""
        return self._added.get(marker)

    def name_of(self, token: int) -> str:
        """Empty for an id that only pads the model's vocabulary."""
        return self._backend.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        name = self.name_of(token)
        if name in self._added:
            return name.encode()
        if self._byte_level and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()

    def encode(self, text: str, *, special: bool) -> list[int]:
        # The batch call lets go of the GIL, so a long prompt does not stall other streams.
        ids: list[int] = self._backend.encode_batch([text], add_special_tokens=special)[0].ids
        return ids

    def decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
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
        longest = max(map(len, self._stops), default=0)
        for at in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
