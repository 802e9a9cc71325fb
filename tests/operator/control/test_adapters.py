"""How a model's adapters reach its replicas, and what its status says of them."""

from dataclasses import replace

import pytest
from msgspec import structs

from hotseat_engine.contract import Adapter, AdapterReport, Adapters, AdapterState, Problem
from hotseat_operator.api.conditions import find
from hotseat_operator.control.runtime import Preparation
from tests.operator.control.memory_runtime import FOOTPRINT, SIZED

SQL = {"name": "sql", "model": "org/sql"}
CHAT = {"name": "chat", "model": "/adapters/chat"}
ON_CLAIM = {"name": "law", "model": "pvc://loras/law"}
AS_ASKED, PINNED = Adapter("sql", "hf://org/sql"), Adapter("sql", "hf://org/sql", "c1")
FOLDER = Adapter("chat", "/adapters/chat")
BROKEN = Problem("UnsupportedAdapter", "it uses DoRA")
SLOTS, MEMORY = 10, 1000


def ready(adapter, commit=None):
    return AdapterReport(adapter, AdapterState.READY, commit)


def loading(adapter):
    return AdapterReport(adapter, AdapterState.LOADING)


def failed(adapter, commit=None):
    return AdapterReport(adapter, AdapterState.FAILED, commit, BROKEN)


def unreadable(adapter):
    return AdapterReport(adapter, AdapterState.FAILED, problem=Problem("AdapterUnreadable", "", True))


def states(rig):
    return {each.name: (each.state, each.reason) for each in rig.status().adapters}


def unready(rig):
    return {replica.pod: replica.unready_adapters for replica in rig.status().replicas}


def given(rig, replica="m-0"):
    return list(rig.fleet.adapters(replica).adapters)


def size(rig, slots=SLOTS):
    sized = structs.replace(SIZED.size, adapter_slots=slots, adapter_memory=MEMORY)
    rig.runtime.sizing = structs.replace(SIZED, size=sized)


@pytest.fixture(autouse=True)
def sized(rig):
    size(rig)


async def test_adapters_come_change_and_go_in_the_same_replica(serving):
    await serving.apply(adapters=[SQL, CHAT])
    assert (given(serving), serving.reason("Progressing")) == ([AS_ASKED, FOLDER], "Loading")
    await serving.report("m-0", adapters=(ready(AS_ASKED, "c1"), ready(FOLDER)))
    assert (unready(serving), serving.reason("Progressing")) == ({"m-0": []}, "Complete")

    await serving.apply(adapters=[SQL | {"revision": "v2"}, CHAT])
    assert given(serving) == [Adapter("sql", "hf://org/sql", "v2"), FOLDER]
    assert states(serving) == {"sql": ("Loading", None), "chat": ("Ready", None)}
    assert unready(serving) == {"m-0": ["sql"]}

    await serving.apply()
    assert (given(serving), states(serving)) == ([], {})
    assert (serving.places(), len(serving.runtime.sizings), serving.runtime.stopped) == ({"m-0": "a"}, 1, {})


async def test_the_first_adapter_is_counted_as_if_the_replica_had_been_placed_with_it(serving):
    before = serving.runtime.records["m-0"].bounds
    await serving.apply(adapters=[SQL])
    await serving.apply(adapters=[SQL, CHAT], replicas=2)
    grown, placed = (record.bounds for record in serving.runtime.records.values())
    assert grown == placed
    assert (grown.floor - before.floor, grown.host_memory - before.host_memory) == (SLOTS, SLOTS + MEMORY)


async def test_every_replica_is_given_the_commit_that_loaded_first(rig):
    await rig.apply(adapters=[SQL], replicas=2)
    await rig.report("m-1", adapters=(ready(AS_ASKED, "c1"),))
    await rig.report("m-0", adapters=(ready(AS_ASKED, "c2"),))
    assert (given(rig, "m-0"), given(rig, "m-1")) == ([PINNED], [PINNED])
    assert (rig.status().adapters[0].resolved_revision, unready(rig)) == ("c1", {"m-0": ["sql"], "m-1": []})
    # The commit outlasts the replicas, and a change to the rest of the spec.
    await rig.apply(adapters=[SQL], replicas=0)
    await rig.apply(adapters=[SQL], dtype="float32")
    assert given(rig, "m-2") == [PINNED]


async def test_a_bad_adapter_fails_alone_and_its_commit_is_not_kept(serving):
    await serving.apply(adapters=[SQL, CHAT])
    await serving.report("m-0", adapters=(failed(AS_ASKED, "c1"), ready(FOLDER)))
    assert states(serving) == {"sql": ("Failed", "UnsupportedAdapter"), "chat": ("Ready", None)}
    assert [serving.reason(each) for each in ("Ready", "Progressing")] == ["Ready", "Complete"]
    assert find(serving.status().conditions, "Degraded").message == "adapter sql failed: it uses DoRA"
    assert given(serving) == [AS_ASKED, FOLDER]
    await serving.apply(adapters=[SQL | {"model": "org/mended"}, CHAT])
    assert (states(serving)["sql"], serving.reason("Degraded")) == (("Loading", None), "AsExpected")


async def test_an_adapter_that_one_replica_serves_is_ready_and_shows_the_others_failure(rig):
    await rig.apply(adapters=[CHAT], replicas=2)
    await rig.report("m-0", adapters=(failed(FOLDER),))
    await rig.report("m-1", adapters=(ready(FOLDER),))
    assert states(rig) == {"chat": ("Ready", "UnsupportedAdapter")}
    assert (unready(rig), rig.reason("Degraded")) == ({"m-0": ["chat"], "m-1": []}, "AdapterFailed")


async def test_an_engine_of_a_release_without_adapters_says_so_and_serves_on(serving):
    await serving.report("m-0", adapters=None)
    await serving.apply(adapters=[SQL])
    assert (states(serving), serving.reason("Ready")) == ({"sql": ("Failed", "EngineTooOld")}, "Ready")
    assert not serving.runtime.records["m-0"].bounds.adapted


@pytest.mark.parametrize(
    ("spec", "room", "may_shorten"),
    [({}, 100, True), ({"gpu": {"maxMemory": 90}, "maxModelLen": 10}, 90, False)],
)
@pytest.mark.parametrize("running", [True, False])
async def test_a_model_whose_usual_slots_do_not_fit_serves_and_is_told_its_room(
    rig, spec, room, may_shorten, running
):
    size(rig, slots=40)
    await rig.apply(adapters=[] if running else [SQL], **spec)
    await rig.report("m-0")
    await rig.apply(adapters=[SQL], **spec)
    assert rig.fleet.adapters("m-0") == Adapters((AS_ASKED,), room, may_shorten)
    assert (rig.reason("Ready"), rig.runtime.records["m-0"].bounds.floor) == ("Ready", room)


async def test_a_neighbour_that_never_gives_way_takes_room_from_the_slots(rig):
    await rig.cordon("b")
    rig.gpus.set_status("a", capacity_bytes=200)
    await rig.apply(adapters=[SQL])
    await rig.apply("steady", sharing={"alwaysAwake": True})
    await rig.reconcile()
    assert rig.fleet.adapters("m-0").room == 200 - FOOTPRINT.minimum


async def test_a_new_replica_goes_where_its_slots_fit(rig):
    size(rig, slots=40)
    rig.gpus.set_status("b", capacity_bytes=200)
    await rig.reconcile()
    await rig.apply(adapters=[SQL])
    assert (rig.places(), given(rig)) == ({"m-0": "b"}, [AS_ASKED])


async def test_a_new_claim_replaces_the_replica_once_and_giving_it_up_does_not(serving):
    await serving.apply(adapters=[CHAT, ON_CLAIM])
    law = Adapter("law", "/adapters/loras/law")
    assert (given(serving, "m-0"), given(serving, "m-1")) == ([FOLDER], [FOLDER, law])
    await serving.report("m-1", adapters=(ready(FOLDER), loading(law)))
    assert list(serving.places()) == ["m-0", "m-1"], "the old one stays until no request would wait"
    await serving.report("m-1", adapters=(ready(FOLDER), ready(law)))
    await serving.apply(adapters=[ON_CLAIM, {"name": "tax", "model": "pvc://loras/tax"}])
    await serving.apply()
    assert list(serving.places()) == ["m-1"]


async def test_an_adapter_on_the_models_own_claim_needs_no_new_replica(rig):
    await rig.apply(model="pvc://loras/base")
    await rig.report("m-0")
    await rig.apply(model="pvc://loras/base", adapters=[ON_CLAIM])
    assert (given(rig), list(rig.places())) == ([Adapter("law", "/models/law")], ["m-0"])


async def test_a_claim_that_cannot_be_mounted_is_left_out_of_every_replica(serving):
    serving.runtime.preparation = Preparation(unusable_claims={"loras": Problem("VolumeNotFound", "")})
    await serving.apply(adapters=[CHAT, ON_CLAIM], replicas=2)
    assert states(serving) == {"chat": ("Loading", None), "law": ("Failed", "VolumeNotFound")}
    assert [(each.claims, given(serving, name)) for name, each in serving.runtime.records.items()] == [
        (set(), [FOLDER])
    ] * 2


async def test_an_adapter_fails_while_the_replica_that_it_needs_cannot_start(serving):
    await serving.apply(adapters=[ON_CLAIM])
    assert states(serving) == {"law": ("Pending", None)}
    trouble = Problem("Unschedulable", "no room " * 500)
    serving.runtime.put(replace(serving.runtime.records["m-1"], trouble=trouble))
    await serving.reconcile()
    assert (states(serving), serving.reason("Ready")) == ({"law": ("Failed", "Unschedulable")}, "Ready")
    assert len(serving.status().adapters[0].message) <= 600, "hundreds of these must fit in one object"


async def test_a_replica_of_other_weights_keeps_the_adapters_that_were_made_for_them(rig):
    await rig.apply(adapters=[SQL, CHAT])
    await rig.report("m-0", adapters=(ready(PINNED, "c1"), ready(FOLDER)))
    await rig.apply(model="org/newer", adapters=[CHAT | {"model": "/newer"}, SQL | {"name": "other"}])
    assert given(rig, "m-0") == [FOLDER]
    assert [each.source for each in given(rig, "m-1")] == ["/newer", "hf://org/sql"]
    assert states(rig) == {"chat": ("Ready", None), "other": ("Pending", None)}


async def test_adapters_in_args_are_in_the_status_and_in_no_order(rig):
    await rig.apply(args=["--enable-lora", "--lora-modules", "chat=/adapters/chat"])
    await rig.report("m-0", adapters=(ready(FOLDER),))
    assert (states(rig), given(rig)) == ({"chat": ("Ready", None)}, [])


async def test_quantization_has_the_model_sized_again_and_replaces_its_replica(serving):
    await serving.apply(quantization="fp8")
    assert (list(serving.places()), len(serving.runtime.sizings)) == (["m-0", "m-1"], 2)


@pytest.mark.parametrize(
    ("had", "now", "waits"),
    [
        (ready(FOLDER), loading(FOLDER), True),
        (ready(FOLDER), unreadable(FOLDER), True),
        (ready(FOLDER), failed(FOLDER), False),
        (unreadable(FOLDER), unreadable(FOLDER), False),
    ],
)
async def test_a_rollout_waits_for_an_adapter_that_it_would_lose_only_for_now(rig, had, now, waits):
    await rig.apply(adapters=[CHAT])
    await rig.report("m-0", adapters=(had,))
    await rig.apply(adapters=[CHAT], dtype="float32")
    await rig.report("m-1", adapters=(now,))
    assert ("m-0" in rig.places(), rig.reason("Progressing")) == (waits, "Loading" if waits else "Complete")
    await rig.report("m-1", adapters=(ready(FOLDER),))
    assert (list(rig.places()), rig.reason("Progressing")) == (["m-1"], "Complete")


async def test_a_replica_that_is_not_heard_is_still_offered_for_the_adapters_that_it_had(rig, monkeypatch):
    await rig.apply(adapters=[SQL, CHAT])
    await rig.report("m-0", adapters=(failed(AS_ASKED), ready(FOLDER)))
    monkeypatch.setattr(rig.fleet, "report", lambda name: None)
    await rig.reconcile()
    assert unready(rig) == {"m-0": ["sql"]}
    await rig.apply(adapters=[SQL, CHAT | {"revision": "v2"}])
    assert unready(rig) == {"m-0": ["sql", "chat"]}
