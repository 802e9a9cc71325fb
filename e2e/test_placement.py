"""Placement heeds host memory, and a replica moves off a device that keeps missing maxWait."""

import json

import pytest

from e2e import product
from e2e.product import NAMESPACE, wait_for_reason
from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.resources import HASTY_MOVES, manifest

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def home(cluster, tmp_path_factory):
    cluster.models.add("tiny", write_tiny_model(tmp_path_factory.mktemp("tiny"), inner=16384))
    with (
        product.installed(cluster, product.tiny_pool(cluster, "20Mi", "20Mi")),
        cluster.namespace() as namespace,
    ):
        cluster.give_models(namespace)
        yield namespace


@pytest.mark.long
def test_a_replica_moves_to_a_device_with_room_and_no_request_is_lost(cluster, home):
    command = [
        "python3",
        "-c",
        f"{HASTY_MOVES}; from hotseat_operator.cli.main import main; main()",
        "operator",
    ]
    hasty = {"spec": {"template": {"spec": {"containers": [{"name": "operator", "command": command}]}}}}
    cluster.kubectl("patch", "deployment/hotseat-operator", "-n", NAMESPACE, "-p", json.dumps(hasty))
    cluster.kubectl("rollout", "status", "deployment/hotseat-operator", "-n", NAMESPACE, "--timeout=180s")
    cluster.wait_for(lambda: len(cluster.get("sharedgpus")["items"]) == 2, what="both devices")
    first, spare = (gpu["metadata"]["name"] for gpu in cluster.get("sharedgpus")["items"])

    def cordon(state):
        cluster.kubectl(
            "patch", "sharedgpu", spare, "--type=merge", "-p", json.dumps({"spec": {"unschedulable": state}})
        )

    def places():
        return sorted(
            pod["metadata"]["annotations"]["hotseat.dev/gpu"] for pod in product.engines(cluster, home)
        )

    cordon(True)
    cluster.apply(
        [manifest(name, home, model="pvc://models/tiny", sharing={"maxWait": "1ms"}) for name in "ab"]
    )
    for name in "ab":
        wait_for_reason(cluster, home, name, "Ready", "Ready")
    with under_load(product.client(cluster), "ab"):
        assert wait_for_reason(cluster, home, "a", "Degraded", "MaxWaitMissed")["status"] == "True"
        assert places() == [first, first]
        cordon(False)
        cluster.wait_for(lambda: places() == sorted([first, spare]), 120, "one replica on each device")
    assert "Moving" in [event["reason"] for event in cluster.get("events", namespace=home)["items"]]


def test_a_model_that_no_node_has_the_host_memory_for_says_so(cluster, home):
    cluster.apply(manifest("vast", home, model="pvc://models/tiny", args=["--kv-offloading-size=100000"]))
    assert "host memory" in wait_for_reason(cluster, home, "vast", "Scheduled", "NoHostMemory")["message"]


def test_the_default_pool_for_kv_yields_to_a_limit_and_to_a_quota(cluster, home, namespace, tmp_path):
    # A token's KV is 16Ki, so the default pool is 1Gi. Without it, an engine requests a little over 512Mi.
    cluster.models.add("wide", write_tiny_model(tmp_path, head_dim=1024))
    cluster.give_models(namespace)
    cluster.kubectl("create", "quota", "small", "--hard=requests.memory=3Gi", "-n", namespace)
    cluster.wait_for(lambda: cluster.get("quota", "small", namespace)["status"]["used"], what="the quota")
    container = {"name": "engine", "resources": {"limits": {"memory": "1536Mi"}}}
    for name, template in {"limited": {"spec": {"containers": [container]}}, "plain": {}}.items():
        cluster.apply(manifest(name, namespace, model="pvc://models/wide", podTemplate=template))
        cluster.wait_for(lambda name=name: product.engines(cluster, namespace, name), 120, f"a Pod of {name}")

    for name, cause in {"limited": "the memory limit in podTemplate", "plain": "ResourceQuota small"}.items():
        wait_for_reason(cluster, namespace, name, "Ready", "Ready")
        (replica,) = cluster.get("hsmd", name, namespace)["status"]["replicas"]
        assert 0 < replica["kvOffloadingBytes"] <= 2**29
        said = [event["message"] for event in cluster.get("events", namespace=namespace)["items"]]
        assert any(f"model {name} is lowered from 1Gi" in each and each.endswith(cause) for each in said)
