"""A very large request's parts, with the test in the worker's place. A text's row is its first token."""

import numpy as np
import pytest

from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.outputs.row_stream import RowStream, pack_texts
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.ipc.messages import Pooled, Standing
from hotseat_shared.http.refusal import Refusal

TEXTS = [[number] * (1 + number % 3) for number in range(11)]
# Two rows of this width fill a part.
WIDTH = 2**23


def answer_all(journal, nan_for=None):
    """The newest part is answered first."""
    for entry in reversed(list(journal.entries.values())):
        texts = entry.request.texts
        tokens, lengths = (np.frombuffer(each, np.int32) for each in (texts.tokens, texts.lengths))
        assert list(texts.types) == tokens.tolist()
        rows = np.float32([np.nan if row == nan_for else row for row in tokens[lengths.cumsum() - lengths]])
        journal.record_pooled([Pooled(entry.request.request_id, len(rows), rows.tobytes(), 1.0)])


def opened(journal):
    return RowStream(journal, Metrics("m"), pack_texts(TEXTS, TEXTS), Standing(), max_entries=1, width=WIDTH)


async def test_the_worker_gets_no_more_than_two_parts_ahead_of_the_reader():
    journal, read = Journal(lambda: None), []
    with opened(journal) as stream:
        answer_all(journal)
        assert not journal.entries
        async for rows in stream:
            read += rows[:, 0].tolist()
            assert len(journal.entries) <= 1
            answer_all(journal)
    assert (read, stream.prompt_tokens) == (list(range(11)), sum(map(len, TEXTS)))


async def test_an_error_names_its_input_among_all_the_parts():
    journal = Journal(lambda: None)
    with pytest.raises(Refusal, match="input 7 is not a number"), opened(journal) as stream:
        answer_all(journal)
        async for _ in stream:
            answer_all(journal, nan_for=7)
    assert not journal.entries


def test_leaving_aborts_every_part_and_frees_the_queue():
    journal = Journal(lambda: None)
    with opened(journal), pytest.raises(Refusal, match="the queue is full"):
        opened(journal)
    assert not journal.entries
