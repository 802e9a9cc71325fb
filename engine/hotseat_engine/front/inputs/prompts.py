"""Turns a chat or a text into tokens. These functions block, so they run in a thread."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from hotseat_engine.front.inputs.image_tokens import tokens_with_tiles
from hotseat_engine.front.inputs.overlong import far_over
from hotseat_engine.front.inputs.overlong_chat import cannot_fit
from hotseat_engine.front.inputs.render_limit import render_limit
from hotseat_engine.front.media.processors import Picture
from hotseat_engine.front.outputs.parsers.interface import PlainText, ReplyFormat
from hotseat_engine.front.prepare import Prepared
from hotseat_engine.front.requests.request import Chat, GenerationRequest, RawPrompts
from hotseat_engine.front.requests.validation import invalid
from hotseat_engine.ipc.messages import Tile
from hotseat_shared.http.refusal import CONTEXT_LENGTH_EXCEEDED


@dataclass(frozen=True)
class TokenizedPrompts:
    tokens: list[list[int]]
    reply_format: ReplyFormat
    # Whether a choice continues its prompt's text. A chat's reply is a new text.
    continued: bool
    # The tiles of a chat's images, in the order of their places in its one prompt.
    tiles: tuple[Tile, ...] = ()


def tokenize_prompts(
    prepared: Prepared, request: GenerationRequest, left: threading.Event, pictures: Sequence[Picture] = ()
) -> TokenizedPrompts:
    """`left` is set when the client has left. There is a picture for each of a chat's images."""
    source = request.prompt
    if isinstance(source, Chat):
        longest = prepared.setup.footprint.max_model_len
        if cannot_fit(source, prepared.chat_format, longest):
            count = len(source.messages)
            message = f"{count} messages are over this model's maximum context length, {longest} tokens"
            raise invalid(source.param, message, CONTEXT_LENGTH_EXCEEDED)
        text = render_chat(prepared, source, left)
        reply_format = prepared.chat_format.reply_format(text, request.tool_use)
        tokens, tiles = tokenize_chat(prepared, source, text, pictures)
        return TokenizedPrompts([tokens], reply_format, continued=False, tiles=tiles)
    prompts = [tokenize_raw(prepared, source, prompt) for prompt in source.prompts]
    return TokenizedPrompts(prompts, PlainText(), continued=True)


def tokenize_raw(
    prepared: Prepared, source: RawPrompts, prompt: str | list[int], always_up_to: int = 0
) -> list[int]:
    """The tokens of one of the source's prompts. Token ids pass as they are."""
    if not isinstance(prompt, str):
        return prompt
    text, special = prepared.tokenizer.literal(prompt), source.add_special_tokens
    return _tokenize(prepared, text, source.param, special=special, always_up_to=always_up_to)


def render_chat(prepared: Prepared, chat: Chat, left: threading.Event) -> str:
    with render_limit(prepared.tokenizer, left, chat.param):
        return prepared.chat_format.render(chat)


def tokenize_chat(
    prepared: Prepared, chat: Chat, text: str, pictures: Sequence[Picture], always_up_to: int = 0
) -> tuple[list[int], tuple[Tile, ...]]:
    """`text` is what `render_chat` has made of the chat."""
    encode = partial(
        _tokenize, prepared, param=chat.param, special=chat.add_special_tokens, always_up_to=always_up_to
    )
    if isinstance(prepared.image_processor, str):
        return encode(text), ()
    return tokens_with_tiles(text, pictures, prepared.image_processor, prepared.tokenizer, encode)


def _tokenize(prepared: Prepared, text: str, param: str, *, special: bool, always_up_to: int) -> list[int]:
    """Refuses a text that cannot fit the context, unless it has at most `always_up_to` characters.

    Tokenizing megabytes takes seconds and gigabytes, so a hopeless text is refused without that.
    """
    longest = prepared.setup.footprint.max_model_len
    if len(text) > always_up_to and far_over(text, longest, prepared.tokenizer):
        message = f"{len(text)} characters are far over this model's maximum context length, {longest} tokens"
        raise invalid(param, message, CONTEXT_LENGTH_EXCEEDED)
    return prepared.tokenizer.encode(text, special=special)


def check_token_ids(prepared: Prepared, param: str, tokens: list[int]) -> None:
    vocabulary = prepared.setup.spec.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise invalid(param, f"it has a token id outside the vocabulary of {vocabulary}")
