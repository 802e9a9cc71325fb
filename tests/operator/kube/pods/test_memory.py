"""An engine Pod's default pool for KV, under a podTemplate, a LimitRange and a quota."""

from unittest import mock

import msgspec
import pytest

from hotseat_engine.contract import ModelSize
from hotseat_operator.control.runtime import OverQuota
from hotseat_operator.kube.objects.pod_parts import memory_request, on_nodes
from hotseat_operator.kube.objects.pod_status import trouble
from hotseat_operator.kube.pods.builders import engine_pod
from hotseat_operator.kube.pods.memory import pod_ceilings, pod_refusal, quota_ceilings, requested_on
from hotseat_operator.kube.pods.pod_runtime import PodRuntime
from hotseat_operator.kube.pods.records import bounds_of
from hotseat_operator.kube.pods.resources import NamespaceLimits
from hotseat_operator.kube.runtime.client import ApiError
from hotseat_operator.policy.placement.choice import Bounds, Placement
from hotseat_operator.policy.placement.host_pool import Budget, Shortage
from tests.operator.kube.pods.test_builders import BY_UUID, GPU, KEYS, SETTINGS
from tests.operator.resources import model
from tests.operator.sizes import footprint

MiB, GiB = 2**20, 2**30
RANGE = {"metadata": {"name": "r"}, "spec": {"limits": [{"type": "Pod"}, {"default": {"memory": "5Gi"}}]}}


def limit_range(**rule):
    return {"metadata": {"name": "r"}, "spec": {"limits": [{"type": "Container", **rule}]}}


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
        ({}, [limit_range(default={"memory": "512Mi"})], []),
        ({}, [limit_range(default={"memory": "512Mi"}, max={"memory": "7Gi"})], [4]),
        (template(limits={"memory": "9Gi"}), [RANGE], [6]),
    ],
)
def test_a_limit_must_hold_the_engine_at_its_largest_and_a_request_its_needs(given, ranges, spare):
    found = pod_ceilings(
        model(podTemplate=given), "engine", {}, NamespaceLimits(ranges), needs=2 * GiB, peak=3 * GiB
    )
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
    found = quota_ceilings(
        NamespaceLimits(quotas=[given]), {"old": Bounds(host_memory=3 * GiB)}, predecessors, needs=2 * GiB
    )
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


def test_a_refusal_names_the_quota():
    said = 'pods "m-1" is forbidden: failed quota: team: must specify limits.cpu for: sidecar'
    problem = pod_refusal(model(), ApiError(403, said))
    assert isinstance(problem, OverQuota) and problem.message.startswith("ResourceQuota team in default does")


def test_a_pool_yields_to_a_quota_on_limits():
    limits = NamespaceLimits(quotas=[quota("10Gi", "1Gi", "limits.memory")])
    (ceiling,) = pod_ceilings(model(), "engine", {}, limits, needs=2 * GiB, peak=3 * GiB)
    assert (ceiling.spare, ceiling.cause) == (2 * GiB, "ResourceQuota q")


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
    problem = trouble(
        {"metadata": {"name": "p"}, "spec": on_nodes(["n"]) | asking("1000Gi"), "status": status}
    )
    assert (problem.missing, problem.requested) == ({Budget("node", node): 0 for node in nodes}, 1000 * GiB)


def test_a_pod_that_may_go_to_several_nodes_is_short_on_none():
    status = unscheduled("0/2 nodes are available: 2 Insufficient memory.")
    assert trouble({"metadata": {"name": "p"}, "spec": on_nodes(["m", "n"]), "status": status}).missing == {}


def asking(*sizes, field="containers", **more):
    return {field: [{"resources": {"requests": {"memory": size}}} | more for size in sizes]}


@pytest.mark.parametrize(
    ("spec", "gibibytes"),
    [
        ({"containers": [{}]}, 0),
        (asking("1Gi", "2048Mi") | {"overhead": {"memory": "1Gi"}}, 4),
        (asking("1Gi") | asking("3Gi", "2Gi", field="initContainers"), 3),
        (asking("1Gi") | asking("3Gi", field="initContainers", restartPolicy="Always"), 4),
        (asking("1Gi") | {"resources": {"requests": {"memory": "5Gi"}}}, 5),
    ],
)
def test_a_pods_request_is_counted_as_the_scheduler_counts_it(spec, gibibytes):
    assert memory_request({"spec": spec}) == gibibytes * GiB


async def test_a_node_is_taken_by_the_pods_that_stay_on_it():
    pods = [
        {"metadata": {}, "spec": asking("1Gi")},
        {"metadata": {"deletionTimestamp": "now"}, "spec": asking("2Gi")},
        {"metadata": {}, "spec": asking("4Gi"), "status": {"phase": "Succeeded"}},
    ]
    client = mock.AsyncMock(**{"pods_on.side_effect": [pods, ApiError(403, "forbidden")]})
    assert [await requested_on(client, "n"), await requested_on(client, "n")] == [GiB, None]


@pytest.mark.parametrize(("others", "lacking"), [("1Gi", 0), ("7Gi", GiB)])
async def test_what_a_node_lacks_counts_other_workloads_and_the_request_in_the_template(others, lacking):
    state = mock.Mock()
    state.nodes.objects = {"n": {"status": {"allocatable": {"memory": "8Gi"}}}}
    client = mock.AsyncMock(**{"pods_on.return_value": [{"metadata": {}, "spec": asking(others)}]})
    runtime = PodRuntime(client, state, SETTINGS, KEYS, *(mock.Mock() for _ in range(5)))
    greedy = model(podTemplate=template(requests={"memory": "2Gi"}))
    assert await runtime.lacking_on("n", greedy, GiB // 2) == lacking
