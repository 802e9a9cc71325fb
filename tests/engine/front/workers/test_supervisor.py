"""The weight image, as real processes write it before any worker starts."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from hotseat_engine.contract import State
from hotseat_engine.front.workers.state_machine import ImageMissing
from hotseat_engine.models.sharding import sharded
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker.runner import Runner
from tests.engine.front.supervised import spawner_with, supervised
from tests.engine.tiny import LIMITS, TINY, generate

SPEC = llama_shaped("float32", **TINY | {"heads": 2})
PROMPT = [5, 12, 33]


@pytest.fixture(scope="module")
def spawner(saboteur):
    with spawner_with(saboteur.environment, ranks=2, kind="cuda") as spawner:
        yield spawner


@pytest.fixture
def setup(tmp_path, saboteur):
    saboteur.plan()
    return setup_for(SPEC, write_weights(SPEC, tmp_path), "cpu", **LIMITS)


@pytest.fixture
def expected(setup):
    return generate(Runner(setup), [PROMPT], 3)[0]


def image_sizes(spawner):
    return [os.fstat(on_disk).st_size for on_disk, _ in spawner.image_fds]


async def test_no_worker_reads_the_checkpoint_and_a_restart_needs_none(setup, expected, spawner, saboteur):
    saboteur.plan({"when": "start", "times": 1, "signal": "SIGKILL"})
    async with supervised([setup], spawner, granted=False) as replica:
        await replica.until(lambda: replica.workers.prepared)
        assert (replica.workers.state, any(replica.holdings), saboteur.struck) == (State.PENDING, False, [0])
        assert any(text.startswith("reading the weights, ") for text in replica.progress)
        Path(setup.weight_files[0]).unlink()
        replica.supervisor.set_grant(setup.footprint.minimum)
        assert (await replica.generate(PROMPT, 3), len(replica.crashes)) == (expected, 1)


async def test_an_image_that_gives_other_numbers_is_made_anew(setup, expected, spawner, saboteur):
    async with supervised([setup], spawner) as replica:
        await replica.until(lambda: replica.workers.loaded)
        os.pwrite(spawner.image_fds[0][0], b"wrong", 0)
        saboteur.plan({"position": 0, "tokens": 3, "times": 1, "signal": "SIGKILL"})
        assert await replica.generate(PROMPT, 3) == expected
        assert [crash.partition(":")[0] for crash in replica.crashes] == ["WorkerKilled", "WrongNumbers"]


def in_memory_and_on_disk(spawner):
    return [os.pread(descriptor, 2**30, 0) for descriptor in reversed(spawner.image_fds[0])]


async def test_sleep_level_2_moves_an_image_that_has_no_worker_and_a_full_disk_loses_nothing(setup, spawner):
    async with supervised([replace(setup, device="cuda:0")], spawner, granted=False) as replica:
        await replica.until(lambda: replica.workers.prepared)
        image, _ = in_memory_and_on_disk(spawner)
        assert len(image) == setup.footprint.weights
        with mock.patch("os.pwrite", side_effect=OSError(errno.ENOSPC, "No space left")):
            assert "No space left" in (await replica.supervisor.set_sleep_level(2)).message
        assert in_memory_and_on_disk(spawner) == [image, b""]
        # This is what a worker leaves that dies in the middle of the move.
        os.pwrite(spawner.image_fds[0][0], b"a part", 0)
        for _ in range(2):
            assert await replica.supervisor.set_sleep_level(2) is None
            assert in_memory_and_on_disk(spawner) == [b"", image]


async def test_an_image_is_made_anew_at_the_level_of_the_last_sleep(setup, spawner):
    async with supervised([replace(setup, device="cuda:0")], spawner, granted=False) as replica:
        await replica.until(lambda: replica.workers.prepared)
        await replica.supervisor.set_sleep_level(2)
        replica.supervisor._apply(ImageMissing())
        await replica.until(lambda: replica.workers.prepared)
        assert [len(image) for image in in_memory_and_on_disk(spawner)] == [0, setup.footprint.weights]


async def test_damaged_weights_fail_the_replica_without_a_turn_and_leave_no_image(setup, spawner):
    async with supervised([replace(setup, spec=replace(SPEC, layers=SPEC.layers * 2))], spawner) as replica:
        await replica.until(lambda: replica.workers.failure)
        assert (replica.workers.failure.reason, replica.workers.prepared) == ("CorruptWeights", False)
        assert (any(replica.holdings), image_sizes(spawner)[0]) == (False, 0)


async def test_the_rank_whose_read_hangs_is_named_and_all_ranks_read_again(
    setup, expected, spawner, saboteur
):
    saboteur.plan({"when": "read", "rank": 1, "times": 1, "sleep": 3600})
    setups = [
        setup_for(sharded(SPEC, 2).for_rank(rank), setup.weight_files, "cpu", **LIMITS) for rank in (0, 1)
    ]

    def hanging(deaths):
        return not deaths and saboteur.struck[0] and not replica.workers.unwritten[0]

    async with supervised(setups, spawner, hanging) as replica:
        assert await replica.generate(PROMPT, 3) == expected
        (report,) = replica.crashes
        assert report.startswith("WorkerStuck: rank 1, while loading (reading the weights)")


async def test_a_gpus_spawner_has_imported_triton_and_the_bindings_but_opened_no_gpu(spawner):
    await spawner.imported()
    mapped = Path(f"/proc/{spawner._process.pid}/maps").read_text()
    assert [part in mapped for part in ("libtriton", "cuda/bindings", "/dev/nvidia")] == [True, True, False]
