"""The workers' life, one transition at a time, with no processes and no clock."""

import dataclasses

import pytest
from msgspec.structs import replace

from hotseat_engine.contract import OUT_OF_MEMORY, Crash, Footprint, Problem, State
from hotseat_engine.front.workers.state import Refit, WorkerPhase, WorkerState
from hotseat_engine.front.workers.state_machine import (
    ChunkKept,
    ConnectJournal,
    Crashed,
    DemandChanged,
    Exited,
    Faulted,
    Forked,
    Granted,
    GrowthDue,
    ImageMissing,
    Kill,
    Log,
    RecordWake,
    RestartDue,
    Spawn,
    SpawnerMissing,
    StartTimer,
    TokenMade,
    WriteImages,
    transition,
)
from hotseat_engine.ipc.heartbeat import Heartbeat, Phase
from hotseat_engine.ipc.messages import WRONG_NUMBERS, ImageProgress, Loaded, Resize, Resized
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.adapters import Slots

OVERHEAD, MINIMUM, LARGEST = 10, 71, 140
FOOTPRINT = Footprint(OVERHEAD, 0, 50, 1, 1, 1, max_model_len=10, max_num_seqs=8)
SETUP = WorkerSetup(None, [], "cuda:0", FOOTPRINT, LARGEST, max_batch_tokens=8)
KILLED = Problem("WorkerKilled", "by a signal", transient=True)
STUCK = Problem("WorkerStuck", "no progress", transient=True)
NO_ROOM = Problem(OUT_OF_MEMORY, "no room", transient=True)
IN_A_STEP = Heartbeat(1, "stepping", phase=None)


class Machine:
    def __init__(self, ranks=1):
        self.workers = WorkerState(setups=[SETUP] * ranks, footprint=FOOTPRINT, load_timeout=120)

    def __call__(self, *events, now=0.0):
        """Returns the last event's commands, without those for the log."""
        for event in events:
            self.workers, commands = transition(self.workers, event, now)
        return [command for command in commands if not isinstance(command, Log)]

    def crash(self, fault=KILLED, heartbeat=IN_A_STEP, *, request_suspected=False, now=0.0):
        crashed = Crashed(fault, heartbeat, Crash("id", fault.reason, ""), request_suspected)
        return self(Faulted(fault, 0), crashed, now=now)


def loaded(footprint=FOOTPRINT):
    return Loaded(footprint, None, checksum=7)


def resized(grant, problem=None):
    return Resized(grant, problem, copy_rate=0.0)


@pytest.fixture
def loading():
    machine = Machine()
    machine(Granted(MINIMUM), Forked())
    return machine


@pytest.fixture
def awake(loading):
    loading(loaded(), resized(MINIMUM))
    return loading


def test_workers_start_only_in_a_grant_that_serves():
    machine = Machine()
    assert (machine(Granted(MINIMUM - 1)), machine.workers.held) == ([], 0)
    assert (machine(Granted(MINIMUM)), machine.workers.held) == ([Spawn()], MINIMUM)


def test_a_stopped_replica_starts_only_for_a_request(awake):
    assert (awake(Granted(0), Exited(), Granted(MINIMUM)), awake.workers.state) == ([], State.STOPPED)
    assert awake(DemandChanged(True)) == [Spawn()]


def test_a_loaded_worker_gets_the_requests_before_its_first_resize(loading):
    assert loading(loaded()) == [ConnectJournal(), Resize(MINIMUM)]


def test_a_model_that_measures_more_than_the_device_has_is_killed(loading):
    (kill,) = loading(loaded(replace(FOOTPRINT, weights=LARGEST)))
    assert kill.fault.reason == "DoesNotFit"


def test_a_load_that_loses_its_grant_is_killed_but_holds_memory_until_reaped(loading):
    assert (loading(Granted(MINIMUM - 1)), loading.workers.held) == ([Kill()], MINIMUM)
    assert (loading(Exited()), loading.workers.held) == ([], 0)


def test_larger_slots_count_only_once_the_workers_are_gone_and_then_wait_for_a_larger_grant(awake):
    refit = Refit(Slots(2, 4, 1), replace(FOOTPRINT, weights=58))
    assert (awake(refit), awake.workers.held, awake.workers.footprint) == ([Kill()], MINIMUM, FOOTPRINT)
    assert (awake(Exited()), awake.workers.footprint, awake.workers.wants_load) == ([], refit.footprint, True)
    assert awake(Granted(MINIMUM + 8)) == [Spawn()]
    ((setup,),) = (load.setups for load in awake(Forked()))
    assert (setup.slots, setup.image_size, setup.checksum, setup.measured) == (refit.slots, 50, 7, False)


def test_a_message_from_a_killed_worker_does_not_revive_it(loading):
    assert loading(Granted(0), Granted(MINIMUM), loaded()) == []
    assert loading.workers.phase is WorkerPhase.STOPPING


def test_a_shrink_counts_only_once_it_is_confirmed(awake):
    assert (awake(Granted(30)), awake.workers.held) == ([Resize(30)], MINIMUM)
    awake(resized(30))
    assert (awake.workers.held, awake.workers.state) == (30, State.ASLEEP)


def test_a_growth_in_flight_counts_after_the_grant_has_fallen(awake):
    assert (awake(Granted(90), Granted(30)), awake.workers.held) == ([], 90)
    assert awake(resized(90)) == [Resize(30)]


def test_a_large_grant_is_filled_a_few_chunks_at_a_time(awake):
    assert awake(Granted(120)) == [Resize(MINIMUM + 32)]
    assert awake(resized(MINIMUM + 32)) == [Resize(120)]


def test_a_grant_below_the_overhead_kills_even_during_a_resize(awake):
    assert awake(Granted(30), Granted(OVERHEAD - 1)) == [Kill()]


def test_an_awake_replica_that_cannot_grow_tries_ever_more_rarely(awake):
    awake(Granted(90))
    for seconds in (2, 4, 8, 16, 32, 60, 60):
        assert awake(resized(MINIMUM, NO_ROOM)) == [StartTimer(seconds, GrowthDue())]
        assert awake(GrowthDue()) == [Resize(90)]


def test_a_sleeper_that_cannot_wake_tries_every_second(awake):
    awake(Granted(30), resized(30), Granted(MINIMUM))
    for _ in range(2):
        assert awake(resized(30, NO_ROOM)) == [StartTimer(1, GrowthDue())]
        awake(GrowthDue())


def test_a_wake_with_requests_is_timed_from_the_grant_to_the_first_token(awake):
    awake(Granted(30), resized(30), DemandChanged(True))
    awake(Granted(MINIMUM), now=10)
    assert (awake(resized(MINIMUM), now=11), awake.workers.serving) == ([], False)
    assert (awake(TokenMade(), now=13), awake.workers.awaits_token) == ([RecordWake(3)], False)


def test_a_crashing_worker_is_not_awake_but_still_holds_its_memory(awake):
    assert awake(Faulted(STUCK, None)) == [Kill(STUCK, None)]
    assert (awake.workers.state, awake.workers.held) == (State.LOADING, MINIMUM)


def test_deaths_in_a_row_back_off_and_then_fail_the_replica(awake):
    for seconds, failed in [(0, False), (0, False), (0.5, False), (1, False), (2, True), (4, True)]:
        assert awake.crash() == [StartTimer(seconds, RestartDue())]
        assert (awake.workers.state == State.FAILED, awake.workers.wants_load) == (failed, not failed)
        assert awake(RestartDue()) == [Spawn()]
        awake(Forked())


def test_a_token_ends_a_row_of_deaths(awake):
    awake.crash()
    awake(RestartDue(), Forked(), loaded(), resized(MINIMUM))
    assert awake.workers.awaits_token
    awake(TokenMade())
    assert awake.workers.restarts.in_a_row == 0


def test_a_death_that_a_request_explains_restarts_at_once(awake):
    assert (awake.crash(request_suspected=True), awake.workers.restarts.in_a_row) == ([Spawn()], 0)


def test_no_worker_starts_and_nothing_is_held_until_every_ranks_image_is_whole():
    machine = Machine(ranks=2)
    assert machine(ImageMissing()) == [Spawn()]
    assert machine(DemandChanged(True), Granted(MINIMUM), Forked()) == [WriteImages([SETUP] * 2)]
    assert machine(ImageProgress(1, 0), ImageProgress(0, 20)) == []
    workers = machine.workers
    assert (workers.state, workers.held, workers.prepared) == (State.PENDING, 0, False)
    assert workers.progress.startswith("reading the weights, 80")
    assert (machine(ImageProgress(0, 0)), machine.workers.prepared) == ([Kill()], True)
    assert (machine(Exited()), machine.workers.held, machine.workers.progress) == ([Spawn()], MINIMUM, "")


def test_a_grant_that_comes_and_goes_does_not_disturb_the_image():
    machine = Machine()
    machine(ImageMissing(), Forked())
    assert (machine(Granted(MINIMUM)), machine(Granted(0))) == ([], [])


def test_a_writer_that_dies_has_all_ranks_begin_again_after_the_pause():
    machine = Machine(ranks=2)
    machine(ImageMissing(), Forked(), ImageProgress(1, 0))
    assert machine.crash(KILLED, Heartbeat(phase=Phase.READING)) == [StartTimer(0, RestartDue())]
    assert (machine(RestartDue()), machine.workers.unwritten) == ([Spawn()], (50, 50))


def test_a_start_that_finds_no_spawner_gives_its_turn_up_until_the_import_has_ended(awake):
    awake.crash()
    awake(RestartDue(), SpawnerMissing())
    assert (awake.workers.held, awake.workers.prepared, awake.workers.wants_fork) == (0, False, False)
    assert (awake(Exited()), awake.workers.prepared) == ([Spawn()], True)


def test_the_next_worker_reuses_the_image_unless_the_numbers_were_wrong(awake):
    awake.crash()
    (load,) = awake(RestartDue(), Forked())
    assert load.setups[0].checksum == 7
    awake.crash(Problem(WRONG_NUMBERS, ""))
    assert (awake(RestartDue(), Forked()), awake.workers.held) == ([WriteImages([SETUP])], 0)
    (load,) = awake(ImageProgress(0, 0), Exited(), Forked())
    assert load.setups[0].checksum is None


@pytest.mark.parametrize(
    ("own_fallback", "fault", "measured"),
    [
        (None, KILLED, True),
        (None, NO_ROOM, False),
        (None, Problem("ProgramFault", ""), False),
        (Problem("KernelsFailed", ""), KILLED, False),
    ],
)
def test_the_next_worker_trusts_the_measured_footprint_unless_something_has_put_it_in_doubt(
    own_fallback, fault, measured, loading
):
    loading(Loaded(FOOTPRINT, own_fallback, checksum=7), resized(MINIMUM))
    loading.crash(fault)
    (load,) = loading(RestartDue(), Forked())
    assert load.setups[0].measured == measured


def test_the_next_worker_tries_for_the_whole_kv_pool_again():
    machine = Machine()
    machine.workers = dataclasses.replace(
        machine.workers, setups=[replace(SETUP, footprint=replace(FOOTPRINT, host_kv=8))]
    )
    machine(Granted(MINIMUM), Forked(), loaded(replace(FOOTPRINT, host_kv=2)), resized(MINIMUM))
    assert machine.workers.footprint.host_kv == 2
    machine.crash()
    (load,) = machine(RestartDue(), Forked())
    assert load.setups[0].footprint.host_kv == 8


def test_a_fallback_changes_the_next_setup_and_drops_the_measured_footprint(loading):
    loading(loaded(replace(FOOTPRINT, overhead=5)), resized(MINIMUM))
    loading.crash(Problem("ProgramFault", ""))
    (load,) = loading(RestartDue(), Forked())
    assert (load.setups[0].reference_kernels, load.setups[0].footprint) == (True, FOOTPRINT)


def test_a_second_hung_load_leaves_the_device_to_others_for_two_timeouts(loading):
    reading = Heartbeat(phase=Phase.READING)
    assert loading.crash(STUCK, reading) == [StartTimer(0, RestartDue())]
    loading(RestartDue(), Forked())
    assert loading.crash(STUCK, reading) == [StartTimer(240, RestartDue())]
    assert "--load-timeout" in loading.workers.failure.message


def test_a_gpu_is_suspected_only_for_as_long_as_a_cordon_may_take(awake):
    awake.crash(Problem("GPUFault", ""), now=100)
    assert [awake.workers.restarts.suspects_gpu(now) for now in (129, 131)] == [True, False]


def test_a_kept_chunk_pays_for_a_turn_until_a_stop_has_lost_one(awake):
    awake(DemandChanged(has_requests=True), Granted(OVERHEAD), resized(OVERHEAD))
    awake(Granted(MINIMUM), resized(MINIMUM), ChunkKept())
    assert awake.workers.serving
    awake(Granted(0), Exited(), Granted(MINIMUM), Forked(), loaded(), resized(MINIMUM), ChunkKept())
    assert not awake.workers.serving
    awake(TokenMade(), Granted(OVERHEAD), resized(OVERHEAD), Granted(MINIMUM), resized(MINIMUM), ChunkKept())
    assert awake.workers.serving
