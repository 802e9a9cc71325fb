"""What the operator does about each change that its watches tell of, with a real fleet and no API server."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.node_faults import NodeFaults
from hotseat_operator.kube.gpu_access.provider import ClusterGpus
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.pods.platform import ClusterPlatform
from hotseat_operator.kube.pods.status import StatusWriter
from hotseat_operator.kube.programs.changes import Changes
from hotseat_operator.local.platform import MemoryPlatform
from tests.operator.kube.pods.test_builders import GPU, KEYS, SETTINGS, pod
from tests.operator.resources import manifest

VERSIONS = itertools.count(1)


def stored(body, uid, **metadata):
    """As the API server would give it after a write."""
    stamps = {"uid": uid, "resourceVersion": str(next(VERSIONS)), "creationTimestamp": "2025-01-01T00:00:00Z"}
    return body | {"metadata": body["metadata"] | stamps | metadata}


def engine(**spec):
    built = pod(**spec)
    built["metadata"]["labels"][labels.MODEL_UID] = "model"
    return stored(built, "pod", name="m-0")


def queued(queue):
    keys = {call.args[0] for call in queue.add.call_args_list}
    queue.add.reset_mock()
    return keys


@pytest.fixture
async def cluster():
    state, admission = ClusterState(SETTINGS), Admission(SETTINGS.caps)
    heartbeats, injections = Heartbeats(60), Injections(SETTINGS.gpu)
    gpus = ClusterGpus(
        None, state, heartbeats, injections, NodeFaults(state, heartbeats, injections, "hotseat")
    )
    platform = ClusterPlatform(None, SETTINGS, state.gpus.get)
    async with Fleet.running(MemoryPlatform()) as fleet:
        triggers = Triggers(fleet, GpuPool(gpus, fleet), admission, batch_writes=True)
        triggers.model_queue, triggers.gpu_queue = mock.Mock(), mock.Mock()
        Changes(state, triggers, admission, fleet, platform, heartbeats, injections, KEYS)
        cluster = SimpleNamespace(
            **vars(state),
            fleet=fleet,
            platform=platform,
            models=admission.models,
            model_queue=triggers.model_queue,
            gpu_queue=triggers.gpu_queue,
            wrote_status=StatusWriter(None, state, admission, fleet).take_own_write,
        )
        cluster.gpu_objects.put(stored(GPU.dump(), "gpu"))
        cluster.model_objects.put(stored(manifest(sharing={"alwaysAwake": True}), "model", generation=1))
        assert (queued(cluster.gpu_queue), queued(cluster.model_queue)) == ({"n-1"}, {"default/m"})
        yield cluster


async def test_a_status_of_our_own_queues_nothing_unless_the_model_changed_meanwhile(cluster):
    own = stored(manifest() | {"status": {"state": "Awake"}}, "model", generation=1)
    cluster.wrote_status(own)
    cluster.model_objects.watched(own, gone=False)
    assert (cluster.models["default/m"].status.state, queued(cluster.model_queue)) == ("Awake", set())

    cluster.model_objects.watched(stored(manifest(), "model", generation=1), gone=False)
    cluster.wrote_status(own)
    assert (cluster.models["default/m"].status.state, queued(cluster.model_queue)) == (None, {"default/m"})

    cluster.wrote_status(stored(manifest(replicas=2), "model", generation=2))
    assert (cluster.models["default/m"].spec.replicas, queued(cluster.model_queue)) == (2, {"default/m"})


async def test_a_pod_follows_its_models_terms_but_keeps_the_memory_that_it_was_placed_for(cluster):
    cluster.pods.put(engine(gpu={"maxMemory": "20Gi"}))
    changed = manifest(gpu={"maxMemory": "30Gi"}, sharing={"maxWait": "1s", "alwaysAwake": True})
    cluster.model_objects.put(stored(changed, "model", generation=2))
    terms = cluster.fleet.replicas_on("n-1")[0].terms
    assert (terms.max_wait, terms.max_memory, terms.always_awake) == (1, 20 * 2**30, False)


async def test_a_pod_that_outlives_its_model_stays_in_the_fleet_and_gives_way(cluster):
    cluster.pods.put(engine(sharing={"alwaysAwake": True}))
    assert cluster.fleet.replica("default/m-0").terms.always_awake
    cluster.model_objects.remove(stored(manifest(), "model"))
    assert not cluster.fleet.replica("default/m-0").terms.always_awake


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
async def test_a_deleted_pod_leaves_the_fleet_and_has_ended_only_if_its_kubelet_said_so(cluster, phase):
    cluster.pods.put(engine())
    cluster.pods.remove(engine() | {"status": {"phase": phase}})
    assert (cluster.fleet.replicas_on("n-1"), queued(cluster.gpu_queue)) == ([], {"n-1"})
    assert cluster.platform.ended("n-1", "pod") == (phase == "Succeeded")
