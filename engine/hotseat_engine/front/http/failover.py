"""Adds failover marks to the stream of any API.

A mark is an SSE comment that says which tokens the events before it stand for. The gateway passes on only
what is marked, so it always knows the tokens that its client has had, and can resume on another replica.
Gateways and engines of different releases work together, so a mark gains a field only if the gateway asks.
"""

from collections import defaultdict

import msgspec

from hotseat_engine.contract import MARK, TRY_ELSEWHERE, Mark, Origin, Receipt
from hotseat_engine.front.apis.interface import Encoder
from hotseat_engine.front.meter import current_meter
from hotseat_engine.front.outputs.events import Delta, Usage
from hotseat_shared.http.error_formats import ErrorFormat
from hotseat_shared.http.events import WAITING, SentEvents
from hotseat_shared.http.refusal import Refusal

_encode = msgspec.json.Encoder().encode


class MarkedEncoder:
    """Wraps the encoder of one stream, and owns the tokens that no mark has told of yet.

    Marks are `enabled` only for a gateway. The other end is the gateway's `stream.py`.
    """

    def __init__(self, encoder: Encoder, errors: ErrorFormat, origin: Origin, *, enabled: bool) -> None:
        self._encoder = encoder
        self._errors = errors
        self._enabled = enabled
        self._meter = current_meter()
        self._started = False
        self._sent = SentEvents()
        # The first mark with tokens carries the origin. After that this is None.
        self._origin: Origin | None = origin
        # For each choice, the tokens that have given nothing to send yet.
        self._unmarked: defaultdict[int, list[int]] = defaultdict(list)

    def replay(self, deltas: list[Delta], usage: Usage) -> None:
        """Brings the encoder to where an earlier replica's was. The client has had what it writes here."""
        self._sent.note(self._start(usage))
        for delta in deltas:
            self._sent.note(self._encoder.delta(delta, usage))

    def keep_alive(self) -> bytes:
        return self._marked(WAITING, Mark())

    def delta(self, delta: Delta, usage: Usage, *, last: bool) -> bytes:
        """The `last` delta of a request shares the mark of `end`, so nobody resumes a finished stream."""
        self._unmarked[delta.choice] += delta.tokens
        events = b"" if self._started else self._start(usage)
        events += self._encoder.delta(delta, usage)
        self._sent.note(events)
        if not events or last:
            return events
        origin, self._origin = self._origin, None
        tokens = self._unmarked.pop(delta.choice)
        receipt = self._receipt() if origin else None
        return self._marked(
            events, Mark(delta.choice, tokens, delta.finish is not None, origin, receipt=receipt)
        )

    def end(self, usage: Usage) -> bytes:
        return self._marked(self._encoder.end(usage), Mark(last=True, receipt=self._receipt()))

    def error(self, refusal: Refusal) -> bytes:
        error = (refusal.status, refusal.code) if self._meter.for_gateway else None
        mark = Mark(last=True, declined=refusal.code in TRY_ELSEWHERE, receipt=self._receipt(), error=error)
        return self._marked(self._errors.event(refusal, self._sent), mark)

    def _start(self, usage: Usage) -> bytes:
        self._started = True
        return self._encoder.start(usage)

    def _receipt(self) -> Receipt | None:
        return self._meter.receipt() if self._meter.for_gateway else None

    def _marked(self, events: bytes, mark: Mark) -> bytes:
        return events + MARK + _encode(mark) + b"\n\n" if self._enabled else events
