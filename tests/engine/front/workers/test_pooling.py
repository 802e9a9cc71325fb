"""A pooling model's requests, from the journal to real worker processes and back."""

import asyncio

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose

from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.outputs.row_stream import RowStream, pack_texts
from hotseat_engine.ipc.messages import Standing
from hotseat_shared.http.refusal import Refusal
from tests.engine.front.supervised import spawner_with, supervised
from tests.engine.worker.pooling import each_alone, setup_of, texts_of
from tests.pooling_models import write_embedder

# No other text has this token.
MARKED = 7
TEXTS = [*texts_of(*[5] * 20, 100, 3), [MARKED, 11], [12, 13]]


@pytest.fixture(scope="module")
def spawner(saboteur):
    with spawner_with(saboteur.environment, ranks=2) as spawner:
        yield spawner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def expected(model):
    return each_alone(model, TEXTS)


async def embed(engine, texts):
    async with asyncio.timeout(120):
        with RowStream(engine.journal, Metrics("m"), pack_texts(texts), Standing(), max_entries=8) as stream:
            return np.concatenate([rows async for rows in stream])


async def test_two_ranks_go_on_after_one_is_killed_and_give_what_one_rank_does(
    model, expected, spawner, saboteur
):
    setup = setup_of(model, "cpu", "--tensor-parallel-size=2")
    saboteur.plan({"holding": MARKED, "rank": 1, "times": 1, "signal": "SIGKILL"})
    async with supervised([replace(setup, spec=setup.spec.for_rank(r)) for r in (0, 1)], spawner) as engine:
        assert_allclose(await embed(engine, TEXTS), expected, atol=1e-5)
        assert [crash.split(",")[0] for crash in engine.crashes] == ["WorkerKilled: rank 1"]


async def test_a_text_that_kills_workers_or_gives_nan_is_named_and_harms_no_other_request(
    model, expected, spawner, saboteur
):
    saboteur.plan({"holding": MARKED, "segfault": True})
    async with supervised([setup_of(model)], spawner) as engine:
        refusal, rows = await asyncio.gather(
            embed(engine, TEXTS), embed(engine, TEXTS[:22] * 2), return_exceptions=True
        )
        assert (refusal.code, saboteur.struck) == ("poison", [4])
        assert str(refusal).startswith("input 22 ends the worker")
        assert_allclose(rows, [*expected[:22]] * 2, atol=1e-5)

        saboteur.plan({"holding": MARKED, "nan": True})
        with pytest.raises(Refusal, match="result for input 1 is not a number"):
            await embed(engine, [TEXTS[20], TEXTS[22]])
        assert_allclose(await embed(engine, TEXTS[:1]), expected[:1], atol=1e-5)
        assert not engine.journal.entries
