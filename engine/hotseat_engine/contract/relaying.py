"""What a gateway and an engine add to a request and its response, which the client never sees."""

import msgspec

from hotseat_engine.contract.receipts import Receipt

# If a request has this header, each run of events in its stream is followed by an SSE comment: `MARK` and a
# `Mark`. The gateway passes on only what is marked, and so always knows which tokens its client has had. If
# it sends the same body with those in `RESUME_FIELD`, any replica of the model goes on from there.
MARKS_HEADER = "Hotseat-Marks"
MARK = b":mark "
RESUME_FIELD = "hotseat_resume"
# A gateway with a store says in this field what a response's `store` and `previous_response_id` should be.
STORED_FIELD = "hotseat_stored"
# A response with this header is JSON in lines, and the header's value names the model's weights. The gateway
# passes on whole lines. If it sends the same body with that header and the count of those lines, any replica
# with those weights sends the rest. The last line has no line break: it closes the JSON, or is an error.
WEIGHTS_HEADER, LINES_HEADER = "Hotseat-Weights", "Hotseat-Lines"
LAST_LINE = b"]}"
# The codes of errors that are about one replica, so that another replica may still answer.
DRAINING, ADAPTER_FAILED = "draining", "adapter_failed"
TRY_ELSEWHERE = frozenset({DRAINING, ADAPTER_FAILED, "model_failed", "queue_full", "model_changed"})


class Origin(msgspec.Struct, frozen=True):
    """What a stream's first replica chose for it. With the tokens, the seed is all of the sampler's state."""

    id: str
    created: int
    seed: int
    # A hash of the weights and the prompt's tokens. A replica whose own differs refuses to resume.
    fingerprint: str


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tells the gateway which tokens the events before it stand for."""

    choice: int = 0
    # The tokens made for that choice since its previous mark, and whether they finished it.
    tokens: list[int] = []
    finished: bool = False
    origin: Origin | None = None
    # True if this mark ends the stream.
    last: bool = False
    # True if the marked event is an error with a code in `TRY_ELSEWHERE`.
    declined: bool = False
    # Only a gateway that has sent `RECEIPT_HEADER` gets a receipt, and a marked error's status and code.
    receipt: Receipt | None = None
    error: tuple[int, str | None] | None = None


class Progress(msgspec.Struct):
    """The tokens of one choice that the client has had."""

    tokens: list[int] = []
    finished: bool = False


class Resume(msgspec.Struct, frozen=True):
    """The value of `RESUME_FIELD`: all that a replica needs to go on with another's stream."""

    origin: Origin
    choices: dict[int, Progress]
