"""What the operator does about each change that its watches tell of, with a real fleet and no API server."""

import itertools
from unittest import mock

import pytest

from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.programs.changes import Changes
from hotseat_operator.local.platform import MemoryPlatform
from tests.operator.kube.pods.test_builders import GPU, SETTINGS, pod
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
    cluster = Cluster(None, SETTINGS, b"key")
    cluster.model_queue, cluster.gpu_queue, cluster.node_queue = mock.Mock(), mock.Mock(), mock.Mock()
    async with Fleet.running(MemoryPlatform(), Changes(cluster).heard) as cluster.fleet:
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
    terms = cluster.fleet.arbiters["n-1"].states["default/m-0"].member.terms
    assert (terms.max_wait, terms.max_memory, terms.always_awake) == (1, 20 * 2**30, False)


async def test_a_pod_that_outlives_its_model_keeps_its_seat_and_gives_way(cluster):
    cluster.pods.put(engine(sharing={"alwaysAwake": True}))
    assert cluster.fleet.member("default/m-0").terms.always_awake
    cluster.model_objects.remove(stored(manifest(), "model"))
    assert not cluster.fleet.member("default/m-0").terms.always_awake


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
async def test_a_deleted_pod_loses_its_seat_and_has_ended_only_if_its_kubelet_said_so(cluster, phase):
    cluster.pods.put(engine())
    cluster.pods.remove(engine() | {"status": {"phase": phase}})
    assert (cluster.fleet.arbiters["n-1"].states, queued(cluster.gpu_queue)) == ({}, {"n-1"})
    assert cluster.platform.ended("n-1", "pod") == (phase == "Succeeded")
