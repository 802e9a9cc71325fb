"""The whole operator, as its one function builds it, over an API server that is a dictionary."""

import asyncio
import copy
import itertools

import msgspec
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from hotseat_engine.contract import PROTOCOL, Sizing
from hotseat_operator.api.conditions import timestamp
from hotseat_operator.control import triggers
from hotseat_operator.health.devices import Census
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.heartbeats import heartbeat
from hotseat_operator.kube.pods.control_key import ControlKeys
from hotseat_operator.kube.programs import operator
from hotseat_operator.kube.runtime import metrics
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import (
    DEPLOYMENTS,
    EVENTS,
    GPUS,
    LEASES,
    MODELS,
    NODES,
    PODS,
    QUOTAS,
    RUNTIME_CLASSES,
    SERVICES,
    ApiError,
)
from tests.operator.control.memory_runtime import SIZED
from tests.operator.kube.pods.test_builders import GPU, SETTINGS
from tests.operator.kube.pods.test_memory import GiB, pool_flags, quota, request, size_with, template
from tests.operator.resources import manifest

UUID = "GPU-1"
OWNER = DEPLOYMENTS.reference("operator", "uid-0")


def merge_patched(known, patch):
    """A JSON merge patch replaces lists whole, and removes what it sets to null."""
    if not isinstance(patch, dict):
        return patch
    known = known if isinstance(known, dict) else {}
    changed = known | {name: merge_patched(known.get(name), value) for name, value in patch.items()}
    return {name: value for name, value in changed.items() if value is not None}


class ApiServer:
    """It has the methods of `Client`, and each write reaches the caches as a watch would bring it."""

    def __init__(self, caches):
        self._caches = {cache.kind: cache for cache in caches}
        self._objects, self._numbers = {}, itertools.count(1)

    def all(self, kind, role=None):
        bodies = [body for (its_kind, _), body in self._objects.items() if its_kind == kind]
        return [body for body in bodies if role in (None, labels.label(body, labels.ROLE))]

    async def get(self, kind, namespace, name):
        return self._objects.get((kind, f"{namespace}/{name}" if namespace else name))

    async def list_in(self, kind, namespaces, selector):
        return []

    async def create(self, kind, body):
        stamps = {"uid": f"uid-{next(self._numbers)}", "creationTimestamp": timestamp()}
        typed = {"apiVersion": kind.api_version, "kind": kind.name}
        if kind == SERVICES:
            body = body | {"spec": body["spec"] | {"ipFamilies": ["IPv4"]}}
        return self._store(kind, typed | body | {"metadata": body["metadata"] | stamps})

    async def merge(self, kind, patch):
        return self._store(kind, merge_patched(self._objects[kind, key_of(patch)], patch))

    async def apply(self, kind, body, manager):
        if (known := self._objects.get((kind, key_of(body)))) is None:
            return await self.create(kind, body)
        if "data" in body:
            return self._store(kind, known | {"data": body["data"]})
        return self._store(kind, known | {"status": known.get("status", {}) | body.get("status", {})})

    async def set_status(self, kind, body, status):
        return self._store(kind, self._objects[kind, key_of(body)] | {"status": status})

    async def delete(self, kind, body, grace_seconds=None):
        if gone := self._objects.pop((kind, key_of(body)), None):
            self._watch(kind, gone, gone=True)
        return gone

    def _store(self, kind, body):
        body = copy.deepcopy(body)
        body["metadata"]["resourceVersion"] = str(next(self._numbers))
        self._objects[kind, key_of(body)] = body
        self._watch(kind, body, gone=False)
        return body

    def _watch(self, kind, body, *, gone):
        if cache := self._caches.get(kind):
            asyncio.get_running_loop().call_soon(lambda: cache.watched(body, gone=gone))


async def until(read):
    async with asyncio.timeout(60):
        while not (found := read()):
            await asyncio.sleep(0.01)
    return found


def ended(container, message):
    return [{"name": container, "state": {"terminated": {"message": message, "exitCode": 0}}}]


def reasons(api):
    return [event["reason"] for event in api.all(EVENTS)]


@pytest.fixture
async def api(monkeypatch, caplog):
    """A node's one GPU is reserved, and the model `m` has been sized and has an engine Pod."""
    monkeypatch.setattr(operator, "watching", lambda client, caches, work: work())
    monkeypatch.setattr(metrics, "OWN", CollectorRegistry())
    monkeypatch.setattr(triggers, "STATUS_DELAY_SECONDS", 0.01)
    state = ClusterState(SETTINGS)
    api = ApiServer(state.caches)
    leading = asyncio.create_task(
        operator._lead(api, state, SETTINGS, await ControlKeys.load(api, SETTINGS, OWNER), {})
    )
    await asyncio.sleep(0)

    await api.create(RUNTIME_CLASSES, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    status = {"capacity": {"nvidia.com/gpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]}
    await api.create(NODES, {"metadata": {"name": "n"}, "spec": {}, "status": status})
    await api.create(LEASES, heartbeat("hotseat", "n", None, [], Census(1, 0)))
    await api.create(GPUS, GPU.dump())
    (reservation,) = await until(lambda: api.all(PODS, "reservation"))
    await api.set_status(PODS, reservation, {"initContainerStatuses": ended("ask", UUID)})

    await api.create(MODELS, manifest())
    (sizing,) = await until(lambda: api.all(PODS, "sizing"))
    await api.set_status(
        PODS, sizing, {"containerStatuses": ended("engine", msgspec.json.encode(SIZED).decode())}
    )
    await until(lambda: api.all(PODS, "engine") and not api.all(PODS, "sizing"))
    yield api
    leading.cancel()
    await asyncio.wait([leading])
    assert leading.cancelled()
    assert not [record for record in caplog.get_records("call") if "try again" in record.message]


async def test_a_model_gets_a_service_a_status_and_an_engine_on_the_reserved_gpu(api):
    ((model,), (engine,)) = api.all(MODELS), api.all(PODS, "engine")
    assert (labels.gpus(engine), [key_of(each) for each in api.all(SERVICES)]) == (["n-1"], ["default/m"])
    assert (model["status"]["url"], model["status"]["resolvedRevision"]) == (
        "http://m.default.svc/v1",
        "c0ffee",
    )
    assert [replica["pod"] for replica in model["status"]["replicas"]] == [engine["metadata"]["name"]]


async def test_an_engine_leaves_when_its_gpu_loses_its_reservation(api):
    await api.delete(PODS, *api.all(PODS, "reservation"))
    await until(lambda: "Retired" in reasons(api))
    assert api.all(PODS, "engine") == []


async def test_an_engine_pod_that_is_deleted_is_replaced(api):
    await api.delete(PODS, *api.all(PODS, "engine"))
    await until(lambda: reasons(api).count("Placed") == 2)


async def test_the_leader_exports_its_gpus_and_models(api):
    exported = generate_latest(metrics.OWN).decode()
    assert 'hotseat_gpu_capacity_bytes{gpu="n-1"}' in exported
    assert 'hotseat_model_desired_replicas{model="default/m"} 1.0' in exported


async def started(api, download_bytes=None, **spec):
    """The engine Pod of a new model, whose default pool is 1Gi."""
    before = [pod["metadata"]["name"] for pod in api.all(PODS, "engine")]
    await api.create(MODELS, manifest("later", **spec))
    (sizing,) = await until(lambda: api.all(PODS, "sizing"))
    size = msgspec.structs.replace(size_with(GiB, yields=True), download_bytes=download_bytes)
    result = msgspec.json.encode(Sizing(PROTOCOL, size=size)).decode()
    await api.set_status(PODS, sizing, {"containerStatuses": ended("engine", result)})
    (event,) = await until(lambda: [each for each in api.all(EVENTS) if each["reason"] == "PoolLowered"])
    (pod,) = (pod for pod in api.all(PODS, "engine") if pod["metadata"]["name"] not in before)
    return pod, event["message"]


async def test_the_tightest_limit_lowers_the_pool_and_an_event_names_it(api):
    async def list_in(kind, namespaces, selector):
        return [quota("5Gi", "2Gi")] if (kind, namespaces) == (QUOTAS, ["default"]) else []

    api.list_in = list_in
    pod, message = await started(api, podTemplate=template(limits={"memory": "3584Mi"}))
    assert (pool_flags(pod), request(pod)) == (["0.5"], "2560Mi")
    assert message.endswith("lowered from 1Gi to 512Mi, because of ResourceQuota q")


async def test_a_limit_that_cannot_be_read_shows_in_a_refusal_and_the_pod_goes_without_a_pool(api):
    create = api.create

    async def list_in(kind, namespaces, selector):
        raise ApiError(403, "forbidden")

    async def create_small(kind, body):
        if kind == PODS and request(body) == "3072Mi":
            raise ApiError(403, "maximum memory usage per Pod is 2Gi")
        return await create(kind, body)

    api.list_in, api.create = list_in, create_small
    pod, message = await started(api)
    assert (pool_flags(pod), request(pod)) == (["0.0"], "2048Mi")
    assert "maximum memory usage per Pod is 2Gi" in message


async def test_a_pod_that_is_refused_for_its_disk_request_goes_without_one(api):
    create = api.create

    async def create_within_quota(kind, body):
        if kind == PODS and "ephemeral-storage" in body["spec"]["containers"][0]["resources"]["requests"]:
            refused.append(body)
            raise ApiError(403, "exceeded quota: q, requested: requests.ephemeral-storage=256Mi")
        return await create(kind, body)

    api.create, refused = create_within_quota, []
    pod, _ = await started(api, download_bytes=GiB, podTemplate=template(limits={"memory": "3584Mi"}))
    assert refused and pod["spec"]["containers"][0]["resources"]["requests"].keys() == {"cpu", "memory"}


async def test_a_pod_that_is_oom_killed_is_replaced_by_one_without_a_pool(api):
    pod, _ = await started(api, podTemplate=template(limits={"memory": "3Gi"}))
    killed = {"name": "engine", "restartCount": 1, "lastState": {"terminated": {"reason": "OOMKilled"}}}
    await api.set_status(PODS, pod, {"containerStatuses": [killed]})
    await until(lambda: [pool_flags(each) for each in api.all(PODS, "engine")] == [["0.0"], ["0.0"]])
    assert pod["metadata"]["name"] not in [each["metadata"]["name"] for each in api.all(PODS)]
