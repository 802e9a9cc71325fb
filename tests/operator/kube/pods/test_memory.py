"""An engine Pod's default pool for KV, under a podTemplate, a LimitRange and a quota."""

import msgspec
import pytest

from hotseat_engine.contract import ModelSize
from hotseat_operator.kube.objects.pod_parts import on_nodes
from hotseat_operator.kube.objects.pod_status import trouble
from hotseat_operator.kube.pods.builders import engine_pod
from hotseat_operator.kube.pods.memory import pod_ceilings, pod_refusal, quota_ceilings
from hotseat_operator.kube.pods.records import bounds_of
from hotseat_operator.kube.runtime.client import ApiError
from hotseat_operator.policy.placement.choice import Bounds, Placement
from hotseat_operator.policy.placement.host_pool import Budget, Shortage
from tests.operator.kube.pods.test_builders import BY_UUID, GPU, SETTINGS
from tests.operator.resources import model
from tests.operator.sizes import footprint

MiB, GiB = 2**20, 2**30
RANGE = {"metadata": {"name": "r"}, "spec": {"limits": [{"type": "Pod"}, {"default": {"memory": "5Gi"}}]}}


def template(**resources):
    return {"spec": {"containers": [{"name": "engine", "resources": resources}]}}


def size_with(pool, *, yields):
    each = msgspec.structs.replace(footprint(0), host_kv=pool)
    return ModelSize("llama", "bfloat16", None, each, each, host_kv_yields=yields)


def built(pool, *, yields=True, **spec):
    size = size_with(pool, yields=yields)
    placement = Placement(("n-1",), size.cuda, size.cuda.minimum, pool_yields=yields)
    return engine_pod(model(**spec), SETTINGS, "release", b"key", size, placement, [GPU], BY_UUID)


def pool_flags(pod):
    args = pod["spec"]["containers"][0]["args"]
    return [arg.partition("=")[2] for arg in args if arg.startswith("--kv-offloading-size")]


def request(pod):
    return pod["spec"]["containers"][0]["resources"]["requests"]["memory"]


def test_an_engine_is_told_the_pool_that_its_pod_requests():
    pod = built(GiB // 2)
    assert (pool_flags(pod), request(pod), bounds_of(pod).reclaimable) == (["0.5"], "2560Mi", GiB // 2)


def test_a_size_that_the_release_stored_gives_no_pool_and_the_users_size_stands():
    assert pool_flags(built(0, yields=False)) == ["0.0"]
    given = built(GiB, yields=False, args=["--kv-offloading-size=1"])
    assert (pool_flags(given), request(given), bounds_of(given).reclaimable) == (["1"], "3072Mi", 0)


def test_a_pool_within_the_users_request_takes_nothing_from_others():
    pod = built(GiB, podTemplate=template(requests={"memory": "8Gi"}))
    assert (request(pod), bounds_of(pod).host_memory, bounds_of(pod).reclaimable) == ("8Gi", 2 * GiB, 0)


@pytest.mark.parametrize(
    ("given", "ranges", "spare"),
    [
        ({}, [], []),
        (template(limits={"memory": "4Gi"}), [], [1]),
        (template(limits={"memory": 4 * GiB, "cpu": 2}), [], [1]),
        (template(limits={"memory": "4294967296e0"}, requests={"memory": "1Gi"}), [], [1, -1]),
        (template(limits={"memory": "plenty"}), [], []),
        ({"spec": {"resources": {"limits": {"memory": "7Gi"}}}}, [], [4]),
        ({}, [RANGE], [2]),
        (template(limits={"memory": "9Gi"}), [RANGE], [6]),
    ],
)
def test_a_limit_must_hold_the_engine_at_its_largest_and_a_request_its_needs(given, ranges, spare):
    found = pod_ceilings(model(podTemplate=given), "engine", ranges, needs=2 * GiB, peak=3 * GiB)
    assert [ceiling.spare / GiB for ceiling in found] == spare


def quota(hard, used="0", name="requests.memory", **spec):
    return {
        "metadata": {"name": "q"},
        "spec": {"hard": {name: hard}, **spec},
        "status": {"used": {name: used}},
    }


@pytest.mark.parametrize(
    ("given", "predecessors", "spare"),
    [
        (quota("10Gi", "3Gi"), [], [2]),
        (quota("10Gi", "3Gi", "memory", scopes=["NotTerminating"]), ["old"], [5]),
        (quota("6Gi", "3Gi"), [], [1]),
        (quota("1Gi", name="limits.memory"), [], []),
        (quota("1Gi", scopes=["Terminating"]), [], []),
    ],
)
def test_a_quota_keeps_the_room_for_a_rollout(given, predecessors, spare):
    found = quota_ceilings([given], {"old": Bounds(host_memory=3 * GiB)}, predecessors, needs=2 * GiB)
    assert [ceiling.spare / GiB for ceiling in found] == spare


EXCEEDED = 'pods "m-1" is forbidden: exceeded quota: q, requested: {}, used: {}, limited: {}'


@pytest.mark.parametrize(
    ("message", "missing"),
    [
        (
            EXCEEDED.format("requests.memory=2560Mi", "requests.memory=3Gi", "requests.memory=5Gi"),
            [512 * MiB],
        ),
        (EXCEEDED.format("memory=2Gi,pods=1", "memory=4Gi,pods=2", "memory=5Gi,pods=2"), []),
        ('Pod "m-1" is invalid: "3Gi": must be less than or equal to memory limit of 2Gi', []),
        (EXCEEDED.format("pods=1", "pods=2", "pods=2"), None),
    ],
)
def test_a_refusal_says_what_is_missing_only_if_memory_is_all_that_is(message, missing):
    problem = pod_refusal(model(), ApiError(403, message))
    assert problem.reason == "PodRefused" and message in problem.message
    assert (list(problem.missing.values()) if isinstance(problem, Shortage) else None) == missing


def unscheduled(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}


@pytest.mark.parametrize(
    ("status", "nodes"),
    [
        (unscheduled("0/2 nodes are available: 1 Insufficient memory."), ["n"]),
        (unscheduled("0/2 nodes are available: 1 Insufficient cpu, 1 Insufficient memory."), []),
        ({"phase": "Failed", "reason": "OutOfmemory", "message": "Node didn't have enough resource"}, ["n"]),
    ],
)
def test_a_pod_that_its_node_has_no_memory_for_is_short_there(status, nodes):
    problem = trouble({"metadata": {"name": "p"}, "spec": on_nodes(["n"]), "status": status})
    assert problem.missing == {Budget("node", node): None for node in nodes}
