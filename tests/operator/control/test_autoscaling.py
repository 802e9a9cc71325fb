"""`spec.autoscaling` in the model controller, on a clock that the test moves."""

import pytest

from hotseat_engine.contract import PROTOCOL, Demand, Problem, Sizing
from hotseat_operator.api.conditions import holds
from hotseat_operator.control.runtime import OverQuota
from hotseat_operator.control.scaling.idle_sizings import MOST_JOBS
from hotseat_operator.policy.lifecycle.autoscaling import SUSTAINED_SAMPLES
from tests.operator.control.memory_runtime import SIZED, MemoryRuntime, Rig
from tests.operator.control.test_fallback import NO_IMAGE, fail, lose, made_from
from tests.operator.resources import model

TERMS = {"minReplicas": 0, "maxReplicas": 4, "targetRequests": 10, "scaleDownAfter": "60s"}
KEY = "default/m"


class Clock:
    def __init__(self, rig):
        self.now, self._rig = 0.0, rig
        rig.controllers.autoscaler._clock = lambda: self.now

    async def passes(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self._rig.controllers.autoscaler.sample()
        await self._rig.reconcile()


@pytest.fixture
def clock(rig):
    return Clock(rig)


async def wake(rig):
    rig.controllers.autoscaler.wake(KEY)
    await rig.reconcile()


@pytest.fixture
async def woken(rig, clock):
    await rig.apply(autoscaling=TERMS)
    await wake(rig)
    await rig.report("m-0")
    return rig


async def test_a_model_at_zero_is_ready_and_has_its_task_and_length(rig):
    await rig.apply(autoscaling=TERMS)
    status = rig.status()
    assert (holds(status.conditions, "Ready"), status.reason, status.rollout) == (True, "Idle", "Complete")
    assert (status.task, status.max_model_len, status.desired_replicas) == ("generate", 10, 0)
    await rig.reconcile()
    assert (rig.status(), rig.runtime.records, len(rig.runtime.sizings)) == (status, {}, 1)


async def test_a_model_at_zero_that_could_not_start_is_not_ready(rig):
    await rig.apply(autoscaling=TERMS, gpu={"minMemory": 101})
    assert (holds(rig.status().conditions, "Ready"), rig.reason("Ready")) == (False, "DoesNotFit")


async def test_an_upgrade_sizes_a_model_at_zero_only_when_it_wakes(rig):
    await rig.apply(autoscaling=TERMS)
    rig.runtime.release = "second"
    await rig.reconcile()
    assert (rig.reason("Ready"), len(rig.runtime.sizings)) == ("Idle", 1)
    await wake(rig)
    assert (rig.places(), len(rig.runtime.sizings)) == ({"m-0": "a"}, 2)


@pytest.mark.parametrize("more", [{}, {"autoscaling": TERMS}])
async def test_replicas_0_turns_a_model_off_and_no_request_wakes_it(rig, more):
    await rig.apply(replicas=0, **more)
    await wake(rig)
    assert (rig.reason("Ready"), rig.places(), rig.runtime.sizings) == ("ScaledToZero", {}, [])


async def test_a_replica_stays_however_long_it_takes_to_start(rig, clock):
    await rig.apply(autoscaling=TERMS)
    await wake(rig)
    await clock.passes(600)
    assert (rig.places(), rig.status().max_model_len) == ({"m-0": "a"}, 10)


async def test_it_goes_to_zero_after_the_last_request_however_short_that_was(woken, clock):
    await clock.passes(50)
    await woken.report("m-0", demand=Demand(1))
    await woken.report("m-0")
    await clock.passes(59)
    assert woken.places() == {"m-0": "a"}
    await clock.passes(2)
    assert (woken.places(), woken.reason("Ready"), list(woken.runtime.stopped)) == ({}, "Idle", ["m-0"])


async def test_a_burst_adds_no_replica(woken, clock):
    await woken.report("m-0", demand=Demand(1000))
    await clock.passes(SUSTAINED_SAMPLES - 2)
    await woken.report("m-0", demand=Demand(10))
    await clock.passes(SUSTAINED_SAMPLES)
    assert woken.places() == {"m-0": "a"}


async def test_lasting_load_adds_one_replica_for_each_gpu_and_they_leave_in_their_time(woken, clock):
    await woken.report("m-0", demand=Demand(40))
    await clock.passes(SUSTAINED_SAMPLES)
    await woken.report("m-1")
    await clock.passes(SUSTAINED_SAMPLES)
    assert woken.places() == {"m-0": "a", "m-1": "b"}
    assert woken.runtime.announced.count("NotScaled") == 1
    await woken.report("m-0", demand=Demand(10))
    await clock.passes(59)
    assert len(woken.places()) == 2
    await clock.passes(2)
    assert woken.places() == {"m-0": "a"}


@pytest.mark.parametrize(("due", "replicas"), [(0, 1), (40, 2)])
async def test_a_batch_keeps_one_replica_and_adds_another_only_once_it_is_due(woken, clock, due, replicas):
    await woken.report("m-0", demand=Demand(40, lines=40, due=due))
    await clock.passes(100)
    assert len(woken.places()) == replicas


async def test_requests_that_pile_up_during_a_start_add_no_replica(rig, clock):
    await rig.apply(autoscaling=TERMS)
    await wake(rig)
    await rig.report("m-0", loaded=False, demand=Demand(40, load=True))
    await clock.passes(20)
    assert rig.places() == {"m-0": "a"}


async def test_a_lost_replica_is_not_replaced_beside_another_of_its_model(woken, clock):
    await woken.report("m-0", demand=Demand(20))
    await clock.passes(SUSTAINED_SAMPLES)
    await woken.report("m-1")
    await woken.cordon("b")
    assert (woken.places(), woken.status().desired_replicas) == ({"m-0": "a"}, 1)


async def test_autoscaling_begins_with_the_replicas_that_are_there_and_keeps_to_its_bounds(rig, clock):
    await rig.apply(replicas=2)
    await rig.apply(autoscaling=TERMS)
    assert len(rig.places()) == 2
    await rig.apply(replicas=2, autoscaling=TERMS | {"maxReplicas": 1})
    assert len(rig.places()) == 1
    await rig.apply(autoscaling=TERMS | {"minReplicas": 3})
    assert len(rig.places()) == 3
    await rig.apply(replicas=2)
    assert (len(rig.places()), rig.status().desired_replicas) == (2, None)


async def test_a_new_leader_keeps_the_count_for_a_whole_period(woken):
    async with Rig.running("a", "b") as successor:
        clock = Clock(successor)
        successor.runtime.put(woken.runtime.records["m-0"])
        successor.triggers.put_model(woken.admission.models[KEY], "")
        await successor.report("m-0")
        await clock.passes(59)
        assert successor.places() == {"m-0": "a"}
        await clock.passes(2)
        assert successor.places() == {}


async def test_after_a_failed_change_at_zero_a_request_starts_the_last_working_revision(woken, clock):
    await clock.passes(61)
    woken.runtime.sizing = Sizing(PROTOCOL, problem=Problem("InvalidArguments", "no such flag"))
    await woken.apply(autoscaling=TERMS, args=["--bad"])
    assert (woken.reason("Ready"), woken.status().rollout) == ("Idle", "Stuck")
    await wake(woken)
    await woken.report("m-1")
    assert (woken.reason("Ready"), woken.status().rollout) == ("Ready", "Stuck")


async def test_a_failed_replica_gives_a_quota_of_one_back_to_the_working_revision(woken, clock, monkeypatch):
    start, worked = MemoryRuntime.start, made_from(woken, "m-0")

    async def start_if_alone(runtime, *args, **options):
        if runtime.records:
            return OverQuota("PodRefused", "exceeded quota: team, requested: requests.cpu=4")
        return await start(runtime, *args, **options)

    monkeypatch.setattr(MemoryRuntime, "start", start_if_alone)
    await clock.passes(61)
    await lose(woken, "m-0")
    await woken.apply(autoscaling=TERMS, dtype="float32")
    await wake(woken)
    await fail(woken, "m-1")
    assert "m-1" in woken.runtime.stopped
    await lose(woken, "m-1")
    assert (made_from(woken, "m-2"), woken.status().rollout) == (worked, "Stuck")


async def test_an_upgrade_that_has_failed_stays_stuck_at_zero_until_it_is_mended(woken, clock, monkeypatch):
    async def without_image(*_):
        return NO_IMAGE

    with monkeypatch.context() as patch:
        patch.setattr(MemoryRuntime, "size", without_image)
        woken.runtime.release = "second"
        await woken.reconcile()
        await clock.passes(61)
        await lose(woken, "m-0")
        assert (woken.places(), woken.reason("Ready"), woken.status().rollout) == ({}, "Idle", "Stuck")
    await woken.reconcile()
    assert (woken.reason("Ready"), woken.status().rollout) == ("Idle", "Complete")


async def test_models_at_zero_share_a_sizing_if_they_are_alike_and_in_one_namespace(rig):
    for name in ("a", "b"):
        await rig.apply(name, autoscaling=TERMS)
    assert (rig.reason("Ready", "b"), len(rig.runtime.sizings)) == ("Idle", 1)
    await rig.apply("c", autoscaling=TERMS, dtype="float32")
    rig.triggers.put_model(model("a", "elsewhere", autoscaling=TERMS), "")
    await rig.reconcile()
    assert len(rig.runtime.sizings) == 3


async def test_few_models_at_zero_are_sized_at_once_and_a_request_goes_ahead_of_the_line(rig):
    running, finish = set(), rig.runtime.size

    async def never_ending(model, request):
        running.add(model.metadata.name)

    rig.runtime.size = never_ending
    for name in [*(f"m{index}" for index in range(MOST_JOBS + 3)), "m"]:
        rig.triggers.put_model(model(name, model=f"org/{name}", autoscaling=TERMS), "")
    await rig.reconcile()
    assert (len(running), rig.reason("Ready")) == (MOST_JOBS, "SizingQueued")
    await wake(rig)
    assert "m" in running
    rig.runtime.size, rig.runtime.sizing = finish, SIZED
    await rig.reconcile()
    assert rig.reason("Ready", f"m{MOST_JOBS + 2}") == "Idle"
