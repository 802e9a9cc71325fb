"""One request to a pooling model under way: its entries in the journal, and the rows that come for it."""

import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotseat_engine.front.meter import current_meter
from hotseat_engine.front.metrics import Metrics, Timing
from hotseat_engine.front.requests.journal import Journal, PoolEntry, Unread
from hotseat_engine.ipc.messages import TOKEN_BYTES, Pooled, Standing, Texts
from hotseat_shared.http.refusal import Refusal

# The results of one part of a request have at most this many numbers, which take 64Mi.
_PART_NUMBERS = 2**24


def pack_texts(
    tokens: Sequence[Sequence[int]], types: Iterable[Sequence[int]] = (), unpooled: int = 0
) -> Texts:
    """Puts tokenized texts end to end. `types` has each text's token types, unless all are 0."""
    return Texts(
        tokens=np.fromiter(chain.from_iterable(tokens), np.int32).tobytes(),
        lengths=np.fromiter(map(len, tokens), np.int32).tobytes(),
        types=bytes(chain.from_iterable(types)),
        unpooled=unpooled,
    )


class RowStream:
    """Owns one request's entries in the journal, until the end of a `with`, which aborts what is left of it.

    Iterating gives the results in the order of the texts, a step's at a time, as [texts, width]. It may raise
    a `Refusal`. Pauses and worker crashes do not show here, because the journal carries on.

    Results may be far larger than their texts. So a very large request enters the journal in parts, as its
    results are read, and a client that reads slowly holds neither much memory nor the device.
    """

    def __init__(
        self,
        journal: Journal,
        metrics: Metrics,
        texts: Texts,
        standing: Standing,
        max_entries: int,
        width: int = 1,
    ) -> None:
        """There must be a text, and each must have from 1 to `max_model_len` tokens of the model's."""
        if not journal.has_room(standing, 1, max_entries):
            raise Refusal(429, f"the queue is full, with {max_entries} open requests", code="queue_full")
        self.prompt_tokens = len(texts.tokens) // TOKEN_BYTES
        self._journal = journal
        self._metrics = metrics
        self._standing = standing
        self._meter = current_meter()
        self._timing = Timing(time.monotonic(), self.prompt_tokens)
        self._parts = _parts(texts, max(_PART_NUMBERS // width, 1))
        self._open: deque[PoolEntry] = deque()
        self._open_parts()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for entry in self._open:
            self._journal.close(entry)

    async def __aiter__(self) -> AsyncIterator[NDArray[np.float32]]:
        while self._open:
            entry, taken = self._open[0], 0
            while entry.prompt or taken < entry.done:
                result = await _next_result(entry)
                rows = np.frombuffer(result.rows, np.float32).reshape(result.count, -1)
                if not (finite := np.isfinite(rows).all(axis=1)).all():
                    index = entry.request.texts.index + taken + finite.argmin()
                    raise Refusal(500, f"the model's result for input {index} is not a number")
                taken += result.count
                self._timing.began = self._timing.began or result.began
                self._meter.note_result(result.began, token=False)
                self._meter.prompt_tokens = self.prompt_tokens
                yield rows
            self._open.popleft()
            self._open_parts()
        self._timing.latest = time.monotonic()
        self._metrics.pooled(self._timing)

    def _open_parts(self) -> None:
        """Keeps a second part open, so that the worker has work while the end of the first is read."""
        for part in islice(self._parts, 2 - len(self._open)):
            self._open.append(self._journal.open_texts(part, Unread(), self._standing))


def _parts(texts: Texts, most: int) -> Iterator[Texts]:
    lengths, start = np.frombuffer(texts.lengths, np.int32), 0
    for first in range(0, len(lengths), most):
        own = lengths[first : first + most]
        stop = start + int(own.sum())
        tokens = texts.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES]
        yield Texts(tokens, own.tobytes(), texts.types[start:stop], texts.unpooled, texts.index + first)
        start = stop


async def _next_result(entry: PoolEntry) -> Pooled:
    while (result := entry.unread.take()) is None:
        await entry.unread.wait()
    if isinstance(result, Refusal):
        raise result
    return result
