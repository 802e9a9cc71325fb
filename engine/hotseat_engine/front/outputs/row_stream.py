"""One request to a pooling model under way: its entry in the journal, and the rows that come for it."""

import time
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

from hotseat_engine.front.metrics import Metrics, Timing
from hotseat_engine.front.requests.journal import Journal, Unread
from hotseat_engine.ipc.messages import Pooled, Texts
from hotseat_shared.refusal import Refusal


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
    """Owns one request's entry in the journal, until the end of a `with`, which aborts what is left of it.

    Iterating gives the results in the order of the texts, a step's at a time, as [texts, width]. It may raise
    a `Refusal`. Pauses and worker crashes do not show here, because the journal carries on.
    """

    def __init__(self, journal: Journal, metrics: Metrics, texts: Texts, max_entries: int) -> None:
        """There must be a text, and each must have from 1 to `max_model_len` tokens of the model's."""
        if len(journal.entries) >= max_entries:
            raise Refusal(429, f"the queue is full, with {max_entries} open requests", code="queue_full")
        self._journal = journal
        self._metrics = metrics
        self._entry = journal.open_texts(texts, Unread())
        self.prompt_tokens = self._entry.prompt

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close(self._entry)

    async def __aiter__(self) -> AsyncIterator[NDArray[np.float32]]:
        entry, taken, began = self._entry, 0, 0.0
        while entry.prompt or taken < entry.done:
            result = await self._next()
            rows = np.frombuffer(result.rows, np.float32).reshape(result.count, -1)
            if not (finite := np.isfinite(rows).all(axis=1)).all():
                raise Refusal(500, f"the model's result for input {taken + finite.argmin()} is not a number")
            taken, began = taken + result.count, began or result.began
            yield rows
        self._metrics.pooled(Timing(entry.arrived, self.prompt_tokens, began, latest=time.monotonic()))

    async def _next(self) -> Pooled:
        unread = self._entry.unread
        while (result := unread.take()) is None:
            await unread.wait()
        if isinstance(result, Refusal):
            raise result
        return result
