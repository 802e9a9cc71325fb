"""The processes that start before there is a heartbeat: the probe for GPUs, and the spawner."""

import os
from unittest import mock

import pytest

from hotseat_engine.errors import Unservable
from hotseat_engine.front.device import find_devices
from hotseat_engine.front.workers import stall
from tests.engine.front.supervised import spawner_with, supervised
from tests.engine.tiny import tiny_setup

TIMEOUT = 1.5


@pytest.fixture(autouse=True)
def sabotaged(saboteur):
    with mock.patch.dict(os.environ, saboteur.environment | {"CUDA_VISIBLE_DEVICES": ""}):
        yield


def test_a_probe_that_hangs_is_named_and_one_that_is_only_slow_is_waited_for(saboteur):
    saboteur.plan({"when": "probe", "times": 1, "sleep": 3600}, {"when": "probe", "crawl": 20})
    with pytest.raises(Unservable, match="no progress in listing the GPUs") as caught:
        find_devices(None, 1, TIMEOUT)
    assert (caught.value.problem.reason, caught.value.problem.transient) == ("GPUUnavailable", True)
    assert [device.kind for device in find_devices(None, 1, TIMEOUT)] == ["cpu"]
    assert saboteur.struck == [1, 1]


def test_a_probe_that_touches_new_pages_for_ever_is_given_up_in_the_end(saboteur):
    saboteur.plan({"when": "probe", "crawl": 36000})
    with mock.patch.object(stall, "_MOST_TIMEOUTS", 0.2), pytest.raises(Unservable, match="no progress"):
        find_devices(None, 1, TIMEOUT)


async def test_an_import_that_hangs_holds_no_memory_asks_for_no_turn_and_fails_by_name(tmp_path, saboteur):
    saboteur.plan({"when": "import", "sleep": 3600})
    with spawner_with({}, ranks=1, timeout=TIMEOUT) as spawner:
        async with supervised([tiny_setup(tmp_path)], spawner) as replica:
            await replica.until(lambda: replica.workers.failure or replica.workers.prepared)
            assert (replica.workers.failure.reason, len(replica.crashes)) == ("WorkerStuck", 2)
            assert "imports torch" in replica.workers.failure.message
            assert not any(replica.holdings)
