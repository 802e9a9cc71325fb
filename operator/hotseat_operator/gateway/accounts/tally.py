"""Adds up what one request has used, over all the replicas that have had it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from hotseat_engine.contract import DECODE, GPU_WAIT, PAUSED, Receipt
from hotseat_operator.gateway.accounts.rate_limits import Permit

_receipts = msgspec.json.Decoder(Receipt)


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Answer(msgspec.Struct):
    usage: _Usage


class Tally:
    """Owns a request's tokens and times. Tokens count once, however many replicas have worked on them."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        # If the request's key has limits, tokens count against those as they come.
        self.permit: Permit | None = None
        # The seconds on earlier replicas and between replicas, and the present one's latest receipt.
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._latest, self._latest_at = Receipt(), 0.0
        self._streaming = False

    @property
    def receipt(self) -> Receipt:
        """The sum, once no replica has the request any more."""
        return Receipt(self.prompt_tokens, self.cached_tokens, self.output_tokens, dict(self._seconds))

    def read_header(self, header: str, *, served: bool) -> None:
        """A replica that has not `served` the request has cost it time, and no tokens."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            receipt = _receipts.decode(header)
            self._take(receipt if served else Receipt(seconds=receipt.seconds))

    def read_mark(self, receipt: Receipt | None, tokens: int, *, last: bool) -> None:
        """`tokens` is the number in all of a stream's marks so far."""
        if receipt:
            self._take(receipt)
            self._streaming = not last
        self._count(tokens)

    def read_old_answer(self, body: bytes) -> None:
        """An engine of an earlier release gives no receipts, and speaks only OpenAI's API."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            usage = msgspec.json.decode(body, type=_Answer).usage
            self._take(Receipt(usage.prompt_tokens, 0, usage.completion_tokens))

    def end_attempt(self) -> None:
        """A stream that was cut off has been decoding since its latest receipt, as far as is known here."""
        for phase, seconds in self._latest.seconds.items():
            self._seconds[phase] += seconds
        if self._streaming:
            self._seconds[DECODE] += time.monotonic() - self._latest_at
        self._latest, self._streaming = Receipt(), False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside the `with`, the gateway waits for the model to have a replica."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._seconds[PAUSED if self.prompt_tokens else GPU_WAIT] += time.monotonic() - began

    def _take(self, receipt: Receipt) -> None:
        self._latest, self._latest_at = receipt, time.monotonic()
        # A replica that goes on with a list of embeddings counts only the texts that were left.
        if receipt.prompt_tokens >= self.prompt_tokens:
            self.prompt_tokens, self.cached_tokens = receipt.prompt_tokens, receipt.cached_tokens
        self._count(receipt.output_tokens)

    def _count(self, output_tokens: int) -> None:
        self.output_tokens = max(self.output_tokens, output_tokens)
        if self.permit:
            self.permit.count(self.prompt_tokens + self.output_tokens)
