"""What an API that generates text consists of: a parser of its requests, and an encoder of its responses.

A new one is listed in `GENERATION_APIS`, in `http/app.py`. Its path and its error format go in
`hotseat_shared/http/routes.py`, which is what the gateway reads.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol

from hotseat_engine.front.outputs.events import Delta, Event, Usage
from hotseat_engine.front.requests.defaults import Defaults
from hotseat_engine.front.requests.request import GenerationRequest
from hotseat_engine.front.requests.validation import B
from hotseat_engine.front.tokenizer import Tokenizer


@dataclass(frozen=True)
class ResponseInfo:
    """What is known of a response before its first token. It is the same on every replica that serves it."""

    id: str
    created: int
    model: str
    choices: int
    # For spelling the tokens of log probabilities.
    tokenizer: Tokenizer
    # The model's own settings, which apply where the request has none.
    defaults: Defaults = field(default_factory=Defaults)

    def call_id(self, choice: int, call: int) -> str:
        """The id is a hash, so that a replica that resumes the stream gives the same one."""
        return hashlib.blake2b(f"{self.id}/{choice}/{call}".encode(), digest_size=12).hexdigest()


class Encoder(Protocol):
    """Writes one response, either with `whole`, or with `start`, `delta` for each token, and `end`.

    The three streaming methods return whole server-sent events, or nothing. An encoder knows nothing of
    failover, provided that its state and its ids follow from its arguments: a replica that resumes a stream
    repeats the earlier calls on a new encoder, without log probabilities, and discards what they return.
    """

    def whole(self, choices: dict[int, list[Event]], usage: Usage) -> bytes:
        """The JSON body of a response that is not streamed, from the events of each choice."""

    def start(self, usage: Usage) -> bytes: ...

    def delta(self, delta: Delta, usage: Usage) -> bytes: ...

    def end(self, usage: Usage) -> bytes: ...


@dataclass(frozen=True)
class GenerationApi(Generic[B]):
    # The name of its operation in the OpenAPI spec.
    name: str
    path: str
    body: type[B]
    parser: Callable[[B], GenerationRequest]
    encoder: Callable[[B, ResponseInfo], Encoder]
