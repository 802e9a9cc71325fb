"""Tells which conversation a request belongs to, from the part of it that every later turn repeats.

That part is its opening: the system prompt, and the messages before the first answer. Only their texts count,
because clients move cache marks from turn to turn, and spell one message now as a string and now as a list.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from pydantic_core import from_json

# No more is read of a field, or hashed of one text, so the cost does not grow with the body.
_FIELD_BYTES, _TEXT_CHARACTERS = 2**18, 4096
_MOST_TEXTS = 64
# A completion's prompt has no turns, so this much of its beginning stands for it.
_PROMPT_CHARACTERS = 256
_ASKING_ROLES = ("system", "developer", "user")
# The members of a message or of a part that hold a text or an image.
_CONTENTS = ("content", "text", "image_url", "url", "source", "data")
# Claude Code puts a block like this before its system prompt, and it differs between requests.
_BILLING = "x-anthropic-billing-header:"


class PromptFields(msgspec.Struct):
    """The fields of chat, completions, Responses and Messages that hold a prompt, as views of the body."""

    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    prompt_cache_key: msgspec.Raw = msgspec.Raw()


class Conversation(NamedTuple):
    # All its turns share this.
    digest: bytes
    # The request holds more than the opening, so a replica has seen its earlier turns.
    continued: bool


def conversation_of(fields: PromptFields) -> Conversation | None:
    """Returns None if the request has no opening."""
    turns = [_head(each) for each in (fields.messages, fields.input)]
    openings = list(map(_opening, turns))
    parts = [_head(each) for each in (fields.prompt_cache_key, fields.system, fields.instructions)]
    parts += openings
    if isinstance(prompt := _head(fields.prompt), str) and len(prompt) >= _PROMPT_CHARACTERS:
        parts.append(prompt[:_PROMPT_CHARACTERS])
    texts = [text[:_TEXT_CHARACTERS] for text in itertools.islice(_texts(parts), _MOST_TEXTS)]
    digest = hashlib.sha256("\0".join(texts).encode()).digest()
    return Conversation(digest, continued=openings != turns) if texts else None


def _head(field: msgspec.Raw) -> object:
    """The value as far as its first bytes go. What is wrong with it is for the engine to say."""
    if not len(field):
        return None
    # The cut may fall inside a character.
    text = bytes(memoryview(field)[:_FIELD_BYTES]).decode(errors="ignore")
    try:
        return from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def _opening(messages: object) -> object:
    if not isinstance(messages, list):
        return messages
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or message.get("role") not in _ASKING_ROLES:
            return messages[:index]
    return messages


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        if value and not value.startswith(_BILLING):
            yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in _CONTENTS:
            yield from _texts(value.get(name))
