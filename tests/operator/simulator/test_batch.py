"""A simulated scheduler counts a request's sliding windows as the engine does."""

import pytest

from hotseat_engine.contract import Footprint, Windows
from hotseat_operator.simulator.batch import Batch, Job

MIXED = {"state_blocks": 10 * 80, "windows": Windows(tables=10, behind=64, blocks=80)}
ONLY = {"windows": Windows(tables=1, behind=64, blocks=80, only=True)}


def running(fields, room, lengths, host=0):
    batch = Batch(Footprint(0, 0, 0, 16, 16, 1, 32768, 8, host_kv=host, **fields))
    batch.resize(room)
    batch.waiting.extend(Job("a", 0.0, length, length + 9, length + 9, length, 0.0) for length in lengths)
    batch.schedule(10**6)
    return batch


@pytest.mark.parametrize(
    ("fields", "length", "held"), [(MIXED, 160, 11 * 160), (MIXED, 8000, 8000 + 12800), (ONLY, 8000, 1280)]
)
def test_a_request_holds_its_windows_and_no_more(fields, length, held):
    assert [len(running(fields, room, [length] * 3).running) for room in (2 * held - 1, 2 * held)] == [1, 2]


@pytest.mark.parametrize(("host", "kept"), [(20800, 8000), (20000, 0)])
def test_a_pause_keeps_a_request_with_windows_whole_or_not_at_all(host, kept):
    batch = running(MIXED, 10**6, [8000], host)
    batch.record(1, 0.0)
    batch.resize(0)
    assert batch.waiting[0].computed == kept
