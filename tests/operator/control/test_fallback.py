"""A failed change never takes a model down: lost replicas are made again from the last working revision."""

from dataclasses import replace

import pytest

from hotseat_engine.contract import PROTOCOL, Demand, Problem, Report, Sizing, State
from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control import model_controller
from hotseat_operator.control.controllers import Controllers
from tests.operator.control.memory_runtime import SIZED
from tests.operator.control.test_adapters import AS_ASKED, PINNED, SQL, given, loading, ready, states
from tests.operator.control.test_model_controller import ALWAYS_AWAKE, FAULTY

BAD_FLAG = Sizing(PROTOCOL, problem=Problem("InvalidArguments", "spec.args: --nope"))
NO_IMAGE = Problem("ImagePullBackOff", "no such image")


async def break_spec(rig, **spec):
    rig.runtime.sizing = BAD_FLAG
    await rig.apply(args=["--nope"], **spec)


async def lose(rig, *replicas):
    for replica in replicas:
        rig.runtime.end(replica)
    await rig.reconcile()


async def fail(rig, replica):
    report = Report(PROTOCOL, "i", State.FAILED, problem=Problem("CorruptWeights", "a file is cut off"))
    rig.fleet._hear(rig.runtime.records[replica], report)
    await rig.reconcile()


async def set_trouble(rig, replica, trouble):
    rig.runtime.put(replace(rig.runtime.records[replica], trouble=trouble, up=False))
    await rig.reconcile()


def restart_operator(rig):
    """Replaces the controllers with new ones that know only the stored model, as a new leader does."""
    stored = rig.admission.models["default/m"].dump()
    rig.triggers.put_model(ModelDeployment.model_validate(stored), "")
    settings = rig.controllers.gpus.settings
    rig.controllers = Controllers(rig.runtime, rig.fleet, rig.pool, rig.admission, rig.triggers, settings)


def made_from(rig, replica):
    return rig.runtime.records[replica].inputs, rig.runtime.records[replica].release


async def test_a_lost_replica_returns_as_it_worked_though_the_operator_has_restarted(serving):
    worked = made_from(serving, "m-0")
    await break_spec(serving)
    assert (serving.status().rollout, serving.status().reason) == ("Stuck", "InvalidArguments")
    restart_operator(serving)
    await lose(serving, "m-0")
    assert made_from(serving, "m-1") == worked
    assert find(serving.status().conditions, "Progressing").holds, "the gateway holds requests for it"
    await serving.report("m-1")
    assert (serving.reason("Ready"), serving.reason("Stalled")) == ("Ready", "InvalidArguments")
    assert (list(serving.places()), serving.runtime.stopped) == (["m-1"], {})


async def test_a_mended_spec_becomes_the_working_revision_once_it_serves(serving):
    await break_spec(serving)
    serving.runtime.sizing = SIZED
    await serving.apply(dtype="float32")
    assert serving.status().working_revision.spec["dtype"] == "auto"
    await serving.report("m-1")
    assert (serving.status().rollout, serving.status().working_revision.spec["dtype"]) == (
        "Complete",
        "float32",
    )
    assert list(serving.places()) == ["m-1"]


async def test_a_change_that_is_undone_replaces_nothing_and_keeps_the_commit(serving):
    await break_spec(serving)
    await serving.apply()
    assert (serving.status().rollout, serving.status().resolved_revision) == ("Complete", "c0ffee")
    await lose(serving, "m-0")
    assert (list(serving.places()), len(serving.runtime.sizings)) == (["m-1"], 2)


@pytest.mark.parametrize("kept", [True, False], ids=["this release", "a release that kept no revision"])
async def test_a_wrong_engine_image_falls_back_on_the_one_that_worked(serving, kept):
    if not kept:
        status = serving.status().model_copy(update={"working_revision": None})
        await serving.runtime.publish(serving.admission.models["default/m"], status, exposed=True)
    serving.runtime.release = "second"
    await serving.reconcile()
    await set_trouble(serving, "m-1", NO_IMAGE)
    await lose(serving, "m-0")
    assert [made_from(serving, name)[1] for name in serving.places()] == ["second", "first"]
    assert serving.status().rollout == "Stuck"


async def test_a_replica_that_is_lost_before_a_change_is_known_to_fail_is_replaced_too(serving):
    worked = made_from(serving, "m-0")
    await serving.apply(dtype="float32")
    await lose(serving, "m-0")
    assert (made_from(serving, "m-2"), serving.status().rollout) == (worked, "Progressing")
    await serving.report("m-1")
    assert list(serving.places()) == ["m-1"]


async def test_a_model_that_was_changed_at_zero_starts_only_its_new_spec(serving):
    await serving.apply(replicas=0)
    await serving.apply(dtype="float32")
    assert list(serving.places()) == ["m-1"]


async def test_a_stuck_model_scales_with_its_working_revision(serving):
    await break_spec(serving, replicas=2)
    assert made_from(serving, "m-1") == made_from(serving, "m-0")
    await break_spec(serving, replicas=0)
    assert serving.places() == {}
    await break_spec(serving)
    assert list(serving.places()) == ["m-2"]


async def test_a_stuck_model_moves_off_a_cordoned_gpu_without_a_gap(serving):
    await break_spec(serving)
    await serving.cordon("a")
    await serving.reconcile()
    assert serving.places() == {"m-0": "a", "m-1": "b"}
    await serving.report("m-1")
    assert serving.places() == {"m-1": "b"}


async def test_a_stuck_model_leaves_a_faulty_gpu(serving):
    await break_spec(serving)
    serving.gpus.set_status("a", health=FAULTY)
    await serving.reconcile()
    assert serving.places() == {"m-1": "b"}


async def test_the_gateway_is_told_the_names_of_a_replica_that_a_failed_change_would_rename(serving):
    await break_spec(serving, servedNames=["renamed"])
    assert [replica.served_names for replica in serving.status().replicas] == [["m"]]


async def test_a_selector_that_matches_no_gpu_is_a_failed_change_too(serving):
    await serving.apply(gpu={"selector": {"matchLabels": {"tpyo": "yes"}}})
    await lose(serving, "m-0")
    assert (list(serving.places()), serving.reason("Stalled")) == (["m-1"], "NoMatchingGPU")


async def test_a_restored_replica_gets_the_adapters_at_the_commits_that_worked(serving):
    await serving.apply(adapters=[SQL])
    await serving.report("m-0", adapters=(ready(AS_ASKED, "c1"),))
    await serving.reconcile()
    await break_spec(serving, adapters=[SQL])
    await lose(serving, "m-0")
    await serving.report("m-1")
    assert (given(serving, "m-1"), states(serving)) == ([PINNED], {"sql": ("Loading", None)})
    await serving.report("m-1", adapters=(loading(PINNED),))
    assert states(serving) == {"sql": ("Loading", None)}
    await serving.report("m-1", adapters=(ready(PINNED, "c1"),))
    assert states(serving) == {"sql": ("Ready", None)}


async def test_a_successor_that_took_the_room_and_failed_gives_it_back_for_good(rig):
    await rig.cordon("b")
    await rig.apply(**ALWAYS_AWAKE)
    await rig.report("m-0")
    await rig.apply(dtype="float32", **ALWAYS_AWAKE)
    await rig.report("m-1", loaded=False, demand=Demand(load=True))
    assert list(rig.places()) == ["m-1"]
    await fail(rig, "m-1")
    assert made_from(rig, "m-2") == made_from(rig, "m-0")
    restart_operator(rig)
    await rig.report("m-2")
    assert (list(rig.places()), rig.reason("Stalled")) == (["m-2"], "CorruptWeights")
    await rig.apply(dtype="float16", **ALWAYS_AWAKE)
    assert list(rig.places()) == ["m-2", "m-3"], "another spec is tried"


@pytest.mark.parametrize(("pause", "left"), [(30, []), (0, ["m-2"])])
async def test_a_working_revision_that_fails_now_leaves_the_room_for_a_while(
    serving, monkeypatch, pause, left
):
    monkeypatch.setattr(model_controller, "_FALLBACK_PAUSE_SECONDS", pause)
    await break_spec(serving)
    await lose(serving, "m-0")
    await fail(serving, "m-1")
    assert list(serving.places()) == left


async def test_a_rollout_stays_stuck_between_the_tries_of_an_engine_that_keeps_ending(serving):
    await serving.apply(dtype="float32")
    await set_trouble(serving, "m-1", Problem("CrashLoopBackOff", "it ended"))
    await set_trouble(serving, "m-1", None)
    assert (serving.status().rollout, serving.reason("Stalled")) == ("Stuck", "CrashLoopBackOff")


async def test_a_revision_that_a_later_version_wrote_is_not_used(serving):
    await break_spec(serving)
    working = serving.status().working_revision.model_copy(update={"format": 2})
    status = serving.status().model_copy(update={"working_revision": working})
    await serving.runtime.publish(serving.admission.models["default/m"], status, exposed=True)
    await lose(serving, "m-0")
    assert serving.places() == {}
