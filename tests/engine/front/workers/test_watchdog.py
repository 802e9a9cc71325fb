import os
from types import SimpleNamespace

import pytest

from hotseat_engine.config.options import LOAD_TIMEOUT, STEP_TIMEOUT
from hotseat_engine.contract import Problem
from hotseat_engine.front.workers.restarts import Restarts
from hotseat_engine.front.workers.watchdog import Timeouts, last_heartbeat, time_allowed, until_stuck
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS, Heartbeat, HeartbeatWriter, Phase
from hotseat_shared.linux.memory_file import memory_file
from tests.engine.tiny import tiny_setup
from tests.engine.worker.inprocess import options_of


def test_the_deadline_fits_the_work_and_by_default_catches_a_decode_in_30_seconds_and_a_load_in_120(tmp_path):
    setup = tiny_setup(tmp_path)

    def seconds(activity, prefill=0, last_step=0.7):
        return time_allowed(
            Heartbeat(1, activity, [1], prefill), setup, Timeouts(STEP_TIMEOUT, LOAD_TIMEOUT), last_step
        )

    assert seconds("stepping") + 2 * BEAT_SECONDS < 30
    assert seconds("stepping") < seconds("stepping", 1) < seconds("stepping", setup.max_batch_tokens)
    assert seconds("stepping", last_step=15) >= 60
    assert seconds("loading") == 120


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [([], 120), (["--step-timeout=3"], 120), (["--step-timeout=100"], 600), (["--load-timeout=7"], 7)],
)
def test_the_load_timeout_rises_with_the_step_timeout_unless_it_is_given(flags, seconds):
    assert options_of("m", *flags).load_patience == seconds


async def test_a_hung_load_is_blamed_on_the_rank_and_the_phase_that_the_others_wait_for(request):
    files = [memory_file("heartbeat") for _ in range(3)]
    for file, phase in zip(files, [Phase.KERNELS, Phase.READING, Phase.KERNELS], strict=True):
        request.addfinalizer(lambda file=file: os.close(file))
        HeartbeatWriter(file).enter(phase)
    fault, rank = await until_stuck(files, lambda: None, SimpleNamespace(), Timeouts(20, 0.1))
    assert (fault.reason, rank) == ("WorkerStuck", 1)
    assert [last_heartbeat(files, each).phase for each in (None, 1, 2)] == [Phase.READING] * 2 + [
        Phase.KERNELS
    ]
    HeartbeatWriter(files[0]).beat("stepping", [7])
    assert last_heartbeat(files, 1).requests == [7]


def test_loads_that_keep_hanging_hold_the_device_for_an_ever_smaller_share_of_the_time():
    records = [Restarts(hung_loads=count) for count in range(1, 7)]
    assert [record.pause_after_hung_load(120) for record in records] == [0, 240, 480, 960, 960, 960]


def test_the_beats_of_a_load_do_not_make_a_worker_that_dies_straight_after_it_look_sound(request):
    heartbeat, restarts = HeartbeatWriter(file := memory_file("heartbeat")), Restarts(in_a_row=4)
    request.addfinalizer(lambda: os.close(file))
    for _ in range(1000):
        heartbeat.tick()
    heartbeat.beat("idle")
    fault = Problem("WorkerDied", "", transient=True)
    assert restarts.after_death(fault, last_heartbeat([file], 0), now=0).pause_after(fault) == (2, True)
