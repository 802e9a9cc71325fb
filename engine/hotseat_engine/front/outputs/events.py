"""The events of a generation, in a form that belongs to no API.

They are structs because those are the cheapest objects to make, and some are made for every token.
"""

from typing import Literal

from msgspec import Struct

from hotseat_engine.ipc import messages


class Text(Struct, frozen=True):
    """More of the answer."""

    text: str


class Reasoning(Struct, frozen=True):
    """More of what the model thinks before it answers."""

    text: str


class ToolCall(Struct, frozen=True):
    """A call begins. `index` counts the calls of its choice from 0."""

    index: int
    name: str


class ToolArguments(Struct, frozen=True):
    """More of the JSON text of a call's arguments."""

    index: int
    text: str


class Logprob(Struct, frozen=True):
    """The log probability of one token, with its likeliest alternatives."""

    token: int
    # None for a prompt's first token, which nothing predicts.
    score: messages.Logprobs | None
    # Where the token's text begins in the text of its choice.
    offset: int


class Finish(Struct, frozen=True):
    """The last event of a choice."""

    reason: messages.Finish | Literal["tool_calls"]
    # The request's stop string or stop token that ended the choice, if one did.
    stop: str | int | None = None
    # How many of the choice's tokens were reasoning.
    reasoning_tokens: int = 0


Event = Text | Reasoning | ToolCall | ToolArguments | Logprob | Finish


class Delta(Struct, frozen=True):
    """What one token adds to one choice. It has no events while its text is held back."""

    choice: int
    # The token, or nothing if the request wants only the echo of its prompt.
    tokens: list[int]
    events: list[Event]
    finish: Finish | None


class Usage(Struct):
    """The tokens of a whole request so far. Several choices of one prompt count that prompt once."""

    prompt_tokens: int
    # How many of the prompt's tokens came from the prefix cache.
    cached_tokens: int = 0
    completion_tokens: int = 0
