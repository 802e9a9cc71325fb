"""What a gateway tells `hotseat usage`. Both routes take `since`, as a number of seconds before now."""

import msgspec

USAGE_PATH = "/usage"
TRACE_PATH = "/usage/trace"


class Total(msgspec.Struct, frozen=True, rename="camel"):
    """What one key has used of one model, which is `namespace/model` or `namespace/model/adapter`."""

    key: str
    model: str
    # The requests that the model has worked on, and those that ended before it did.
    requests: int
    failed: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class Totals(msgspec.Struct, frozen=True):
    data: list[Total]


class Arrival(msgspec.Struct, frozen=True, rename="camel"):
    # Seconds since the epoch.
    time: float
    model: str
    prompt_tokens: int
    output_tokens: int


class TracePage(msgspec.Struct, frozen=True):
    data: list[Arrival]
    # The next request gives this as `after`, in place of `since`. The last page has None.
    after: str | None
