"""The claims of two gateways on one batch, in the orders that a kill or a frozen gateway brings about."""

import time

import pytest

from hotseat_operator.store import batch_lines, batches, files, retention
from hotseat_operator.store.batch_lines import COMPLETED, FAILED, Line, Result
from hotseat_operator.store.batches import Batch, ClaimLost, Status, Totals


@pytest.fixture
async def new(database):
    file = await database.run(files.Draft(database, "team").publish, "in.jsonl", "batch")
    now = time.time()
    batch = Batch("batch_1", "team", None, "/v1/completions", file.id, "1h", None, None, now, now + 3600)
    await database.run(batches.create, batch)
    return batch


async def started(database, batch):
    claimed = await database.run(batches.claim, batch)
    await database.run(batch_lines.add, batch.id, [Line(number, "m", "0", b"{}", 2) for number in (1, 2, 3)])
    await database.run(batch_lines.open_queues, batch.id, {"m": 3})
    await database.run(batches.advance, claimed, Status.IN_PROGRESS)
    (queue,) = await database.run(batch_lines.queues)
    return queue


async def test_a_lines_first_result_stands_and_counts_once(database, new, monkeypatch):
    async def claim(claimant, count):
        return [line.number for line in await database.run(batch_lines.claim, queue, claimant, count, 100)]

    queue = await started(database, new)
    assert await claim("alive", 1) == [1]
    monkeypatch.setattr(batch_lines, "CLAIM_SECONDS", 0)
    assert (await claim("frozen", 1), await claim("alive", 3)) == ([2], [2, 3])

    first = Result(2, COMPLETED, b"first", {"output_tokens": 5})
    for result in (first, first, Result(2, FAILED, b"late")):
        await database.run(batch_lines.record, queue, [result], 0)
    await database.run(batches.cancel, "team", new.id)
    await database.run(batch_lines.record, queue, [Result(3, COMPLETED, b"after the end")], 0)

    assert [line.content for line in await database.run(batch_lines.page, new.id, 0)] == [
        b"{}",
        b"first",
        b"{}",
    ]
    assert await database.run(batches.totals, [new.id]) == {new.id: Totals(3, 1, output_tokens=5)}


async def test_a_stage_has_one_gateway_and_passes_on_when_its_claim_lapses(database, new, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batches, "CLAIM_SECONDS", 0)
        frozen = await database.run(batches.claim, new)
    successor = await database.run(batches.claim, new)
    assert await database.run(batches.claim, new) is None
    with pytest.raises(ClaimLost):
        await database.run(batches.advance, frozen, Status.IN_PROGRESS)
    await database.run(batches.renew, successor)
    await database.run(batches.cancel, "team", new.id)
    with pytest.raises(ClaimLost):
        await database.run(batches.renew, successor)


async def test_a_sweep_removes_the_lines_that_an_ended_batch_has_left(database, new):
    await started(database, new)
    await retention.sweep(database, time.time())
    assert len(await database.run(batch_lines.page, new.id, 0)) == 3
    claimed = await database.run(batches.claim, await database.run(batches.cancel, "team", new.id))
    await database.run(batches.advance, claimed, Status.CANCELLED)
    await retention.sweep(database, time.time())
    assert await database.run(batch_lines.page, new.id, 0) == []
