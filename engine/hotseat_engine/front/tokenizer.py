"""A model's tokenizer and its chat template."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from hotseat_engine.checkpoint.pooling.text_settings import TextSettings
from hotseat_engine.checkpoint.pretrained import (
    of_named_class,
    processor_template_in,
    sandbox_of,
    template_in,
    templating,
    tokenizer_in,
)
from hotseat_engine.errors import Unservable
from hotseat_engine.front.tekken.chat import TekkenChat
from hotseat_engine.front.tekken.vocabulary import BYTE_NAMES, Tekken
from hotseat_shared.http.refusal import Refusal

_FEW_TOKENS = 1024
_TEKKEN = "tekken.json"
_BYTES = {name: byte for byte, name in BYTE_NAMES.items()}


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    # The runs before, between and after the texts.
    tokens: list[list[int]]
    # The token types of those runs, and of one token of each text. All are empty if the model takes none.
    run_types: list[bytes]
    text_types: list[bytes]

    def types(self, first: int, second: int) -> bytes:
        """The token types of a framed pair of these lengths."""
        before, between, after = self.run_types
        return before + self.text_types[0] * first + between + self.text_types[1] * second + after


class Tokenizer:
    """Wraps the Hugging Face tokenizer. It never changes, so all requests and threads share it."""

    def __init__(self, folder: Path, template: str | None = None, text: TextSettings | None = None) -> None:
        """`template` replaces the model's own chat template. `text` is given for a pooling model."""
        try:
            # It is set if the tokens are those of tekken.json.
            self._tekken = None
            if (folder / _TEKKEN).is_file() and not (folder / "tokenizer.json").is_file():
                self._tekken = Tekken(folder / _TEKKEN)
                self._backend: tokenizers.Tokenizer = self._tekken.backend()
                self._pretrained = templating(self._tekken.special, template_in(folder))
            else:
                # A pooling model gets the tokenizer that sentence-transformers would load.
                self._pretrained = of_named_class(folder) if text else tokenizer_in(folder)
                self._backend = self._pretrained.backend_tokenizer
            found = template or self._pretrained.chat_template or processor_template_in(folder)
        except Exception as error:
            raise Unservable(
                "InvalidModel", f"cannot load the tokenizer in {folder}: {error}"[:800]
            ) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        if text and text.lowercase:
            steps = [tokenizers.normalizers.Lowercase(), self._backend.normalizer]
            self._backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
        self.longest_token = max(map(len, self._backend.get_vocab()))
        self.end_token: int | None = self._pretrained.eos_token_id
        # transformers picks among named templates: `tool_use` for a request with tools, or else `default`.
        named = found if isinstance(found, dict) else {"default": found} if found else {}
        self._pretrained.chat_template = {name: text.removeprefix("\ufeff") for name, text in named.items()}
        # The source of all of its chat templates.
        self.template_text = "\n".join(named.values())
        # Mistral's own format serves where the model has no template, or one with no place for tools.
        self._tekken_chat = None
        if not template and not re.search(r"[{%][^{}]*\btools\b", self.template_text):
            with contextlib.suppress(OSError, ValueError):
                self._tekken_chat = TekkenChat(self._tekken or Tekken(folder / _TEKKEN), self.literal)
        added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, each in added.items() if each.special)
        self._added = {each.content: token for token, each in added.items()}
        decoder = self._backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()

    def serialized(self) -> str:
        text: str = self._backend.to_str()
        return text

    def marker_id(self, marker: str) -> int | None:
        """The marker's id, if it was added to the vocabulary as a token of its own."""
        return self._added.get(marker)

    def named_token(self, role: str) -> str | None:
        """The special token to which tokenizer_config.json gives this role, such as `boi_token`."""
        token = getattr(self._pretrained, role, None)
        return str(token) if token else None

    def name_of(self, token: int) -> str:
        """The token's name in the vocabulary. It is empty for an id that is only padding."""
        return self._backend.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        """The bytes that the token adds to a text, which may be part of a character."""
        name = self.name_of(token)
        if name in self._added:
            return name.encode()
        if self._byte_level and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()

    def literal(self, text: str) -> str:
        """A client's text, made ready for `encode`. With tekken.json, it can never spell a special token."""
        return self._tekken.literal(text) if self._tekken else text

    def encode(self, text: str, *, special: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall other streams.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes texts in parallel, and adds no special tokens."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def frames(self) -> dict[int, Frame]:
        """The frames of one text and of two."""
        return {count: self._frame(count) for count in (1, 2)}

    def _frame(self, count: int) -> Frame:
        probe = self._backend.encode("a", "a" if count == 2 else None)
        width = int("token_type_ids" in self._pretrained.model_input_names)
        runs: list[list[int]] = [[] for _ in range(count + 1)]
        run_types, text_types, run = [b""] * (count + 1), [b""] * count, 0
        for token, kind, text in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
            if text is None:
                runs[run].append(token)
                run_types[run] += bytes([kind] * width)
            else:
                text_types[text], run = bytes([kind] * width), text + 1
        return Frame(runs, run_types, text_types)

    def decode(self, tokens: list[int]) -> str:
        # Only the batch call releases the GIL, which pays for a whole prompt and not for a few tokens.
        if len(tokens) > _FEW_TOKENS:
            return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        return text

    def sandboxes(self) -> Iterator[Any]:
        """The Jinja environment in which transformers runs each of its chat templates."""
        for source in self._pretrained.chat_template.values():
            # A template that does not compile has none, and `render` says why.
            with contextlib.suppress(Exception):
                yield sandbox_of(source)

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], param: str = "messages"
    ) -> str:
        """Applies the chat template, which transformers runs in Jinja's sandbox. An error names `param`."""
        templates, own = self._pretrained.chat_template, self._tekken_chat
        if not (templates or own):
            raise Refusal(400, "this model has no chat template; use /v1/completions", param=param)
        try:
            if own and (variables.get("tools") or not templates):
                return own.render(messages, variables)
            return str(self._pretrained.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:
            raise Refusal(400, f"the chat template refused the messages: {error}", param=param) from error
