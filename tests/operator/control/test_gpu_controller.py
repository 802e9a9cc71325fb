"""What the GPU controller makes of its provider's and the fleet's findings."""

from hotseat_operator.control.runtime import AgentContact


async def test_a_gpu_whose_agent_is_silent_keeps_its_replicas_and_takes_no_more(serving):
    serving.gpus.contact = AgentContact("it is silent", patience=0)
    await serving.apply(replicas=2)
    assert (serving.gpu_reason("a", "Healthy"), serving.places()) == ("AgentSilent", {"m-0": "a"})


async def test_a_gpu_is_due_again_when_its_agent_would_count_as_silent(rig):
    rig.gpus.contact = AgentContact(patience=3)
    assert await rig.controllers.gpus.reconcile("a") == 3


async def test_a_replica_that_the_arbiter_finds_silent_is_killed(serving, monkeypatch):
    monkeypatch.setattr(serving.fleet, "silent", lambda gpu: ["m-0"] if gpu == "a" else [])
    await serving.reconcile()
    assert serving.runtime.killed == ["m-0"]


async def test_memory_out_of_reach_cordons_a_gpu_only_once_its_replica_was_stopped(serving, monkeypatch):
    monkeypatch.setattr(serving.fleet, "unaccounted", lambda gpu: ["m-0"] if gpu == "a" else [])
    await serving.apply(replicas=0)
    assert serving.gpu_reason("a", "Cordoned") == "InService"
    await serving.reconcile()
    assert serving.gpu_reason("a", "Cordoned") == "PodWillNotEnd"
