"""Waking, and Services through the gateways, in the whole operator."""

import asyncio

import msgspec
import pytest

from hotseat_operator.kube.objects import labels, wakes
from hotseat_operator.kube.runtime.client import ENDPOINT_SLICES, LEASES, MODELS, PODS, SERVICES
from tests.operator.control.memory_runtime import SIZED
from tests.operator.kube.programs.test_operator import api, ended, until  # noqa: F401
from tests.operator.resources import manifest


@pytest.fixture
def cluster(api):  # noqa: F811
    return api


async def add_gateway(cluster, name, address, ready="True"):
    metadata = {"namespace": "hotseat", "name": name, "labels": {labels.ROLE: labels.GATEWAY}}
    ips = [{"ip": address}, {"ip": "fd00::1"}]
    status = {"podIPs": ips, "conditions": [{"type": "Ready", "status": ready}]}
    return await cluster.create(PODS, {"metadata": metadata, "spec": {}, "status": status})


def addresses(cluster):
    return [each["addresses"][0] for one in cluster.all(ENDPOINT_SLICES) for each in one["endpoints"]]


def named(cluster, kind, name):
    return next(each for each in cluster.all(kind) if each["metadata"]["name"] == name)


def status(cluster, name):
    return named(cluster, MODELS, name).get("status", {})


async def add_at_zero(cluster):
    await cluster.create(MODELS, manifest("z", autoscaling={"minReplicas": 0}))
    (sizing,) = await until(lambda: cluster.all(PODS, "sizing"))
    result = ended("engine", msgspec.json.encode(SIZED).decode())
    await cluster.set_status(PODS, sizing, {"containerStatuses": result})
    await until(lambda: status(cluster, "z").get("reason") == "Idle" and not cluster.all(PODS, "sizing"))


async def test_a_routed_service_names_the_gateways_that_are_ready(cluster):
    first = await add_gateway(cluster, "first", "10.0.0.1")
    await add_gateway(cluster, "starting", "10.0.0.2", ready="False")
    await add_at_zero(cluster)
    (routed,) = cluster.all(ENDPOINT_SLICES)
    assert (addresses(cluster), routed["ports"][0]["port"]) == (
        ["10.0.0.1"],
        status(cluster, "z")["gatewayPort"],
    )
    assert named(cluster, SERVICES, "z")["spec"]["selector"][labels.ROLE] != "engine"
    await add_gateway(cluster, "second", "10.0.0.3")
    await cluster.delete(PODS, first)
    await until(lambda: addresses(cluster) == ["10.0.0.3"])
    marks = [each for each in cluster.all(ENDPOINT_SLICES)[0]["metadata"]["labels"] if "gateway." in each]
    assert marks == [f"{labels.GATEWAY_PREFIX}second"]


async def test_a_deleted_slice_is_made_again(cluster):
    await add_at_zero(cluster)
    (routed,) = cluster.all(ENDPOINT_SLICES)
    await cluster.delete(ENDPOINT_SLICES, routed)
    (again,) = await until(lambda: cluster.all(ENDPOINT_SLICES))
    assert again["ports"] == routed["ports"]


async def test_a_service_that_another_model_owns_gets_no_endpoint_slice(cluster):
    await cluster.create(MODELS, manifest("z", serviceName="m", serviceRouting="gateway", replicas=0))
    await until(lambda: status(cluster, "z").get("reason") == "ServiceNameTaken")
    assert cluster.all(ENDPOINT_SLICES) == []


async def test_a_gateways_wake_request_starts_a_replica_even_after_the_lease_was_deleted(cluster):
    await add_at_zero(cluster)
    await cluster.delete(LEASES, named(cluster, LEASES, wakes.NAME))
    await until(lambda: cluster.all(LEASES, "wakes"))
    sender = wakes.WakeSender(cluster, "hotseat")
    sending = asyncio.create_task(sender.run())
    sender.wake("default/z")
    await until(lambda: status(cluster, "z").get("replicas"))
    sending.cancel()
    assert not named(cluster, LEASES, wakes.NAME)["metadata"]["annotations"]
