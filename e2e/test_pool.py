"""What the pool does when a node's driver, its GPUs' layout or its owner's plans change."""

from contextlib import contextmanager

import pytest

from e2e import product
from e2e.product import NAMESPACE, condition, name_of, serves_on, wait_for_reason, wait_until_reserved
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = pytest.mark.timeout(600)

RESERVATIONS = "hotseat.dev/role=reservation"
CLIENT_LABEL = "nvidia.com/gpu.deploy.client"


@pytest.fixture(scope="module")
def installation(cluster, gpu_node, tmp_path_factory):
    cluster.models.add("small", write_tiny_model(tmp_path_factory.mktemp("small")))
    ours = {"operator": product.on("n1"), "gateway": product.on("n1")}
    # A GPU that MIG has split counts as faulty, and returns only after a clean period.
    values = product.gpu_pool(cluster) | ours | {"health": {"probeInterval": "1s", "cleanPeriod": "2s"}}
    with product.installed(cluster, values), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        yield namespace


@pytest.fixture
def home(cluster, gpu_node, installation):
    """A namespace without models, once every GPU is reserved and in service."""
    product.remove_models(cluster, installation)
    wait_until_reserved(cluster, len(gpu_node.uuids))
    cluster.wait_for(
        lambda: all(
            condition(gpu, "Cordoned")["reason"] == "InService" for gpu in cluster.get("sharedgpus")["items"]
        ),
        what="every GPU to be in service",
    )
    return installation


def reservations(cluster):
    return cluster.get("pods", namespace=NAMESPACE, selector=RESERVATIONS)["items"]


def pool_fault(cluster, gpu_node, reason):
    """The message of the node's condition, once it has this reason and there is an Event for it."""

    def shown():
        fault = condition(cluster.get("node", gpu_node.name), "HotseatPoolFault")
        events = cluster.get("events", namespace="default")["items"]
        told = any((event["reason"], event.get("message")) == (reason, fault["message"]) for event in events)
        return fault["reason"] == reason and told and fault["message"]

    return cluster.wait_for(shown, what=f"the node to show {reason}")


@contextmanager
def driver_upgrade(cluster, node):
    """The GPU Operator cordons the node, pauses its operands, and evicts the Pods that request a GPU."""
    cluster.kubectl("cordon", node)
    cluster.kubectl("label", "node", node, "--overwrite", f"{CLIENT_LABEL}=paused-for-driver-upgrade")
    cluster.kubectl("delete", "pods", "-n", NAMESPACE, "-l", RESERVATIONS, "--wait=false")
    try:
        yield
    finally:
        cluster.kubectl("label", "node", node, "--overwrite", f"{CLIENT_LABEL}=true")
        cluster.kubectl("uncordon", node)


def test_the_doctor_passes_after_the_install_and_names_an_old_driver(cluster, gpu_node, home):
    checks = product.doctor(cluster)
    assert {"nodes", "runtime class", "driver", "agent", "reservations", "leader", "probe"} <= checks.keys()
    assert all(lines.startswith("ok: ") for lines in checks.values()), checks
    with gpu_node.changed(driver="570.86.15"):
        driver = product.doctor(cluster)["driver"]
    assert driver.startswith("failed: node n2 has driver 570.86.15")
    assert "580 or later" in driver


def test_nothing_of_ours_holds_a_gpu_through_a_driver_upgrade_and_the_model_returns(cluster, gpu_node, home):
    cluster.apply(manifest("m", home, model="pvc://models/small"))
    pod, _ = serves_on(cluster, home, "m")

    def on_the_node():
        pods = [pod for each in (NAMESPACE, home) for pod in cluster.get("pods", namespace=each)["items"]]
        return [name_of(pod) for pod in pods if pod["spec"].get("nodeName") == gpu_node.name]

    with driver_upgrade(cluster, gpu_node.name):
        cluster.wait_for(lambda: not on_the_node(), 90, "the agent, the reservations and the engine to go")
        assert gpu_node.name in wait_for_reason(cluster, home, "m", "Ready", "NodeDrained")["message"]
        pooled = [condition(gpu, "Pooled") for gpu in cluster.get("sharedgpus")["items"]]
        assert {(each["status"], each["reason"]) for each in pooled} == {("False", "NodeDrained")}
    serves_on(cluster, home, "m", other_than=pod)


def test_a_drain_by_taint_frees_the_node_for_its_autoscaler(cluster, gpu_node, home):
    cluster.apply(manifest("m", home, model="pvc://models/small"))
    pod, _ = serves_on(cluster, home, "m")
    for each in (pod, *reservations(cluster)):
        assert each["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    cluster.kubectl("taint", "node", gpu_node.name, "karpenter.sh/disrupted:NoSchedule")
    try:
        cluster.wait_for(
            lambda: not reservations(cluster) and not product.engines(cluster, home),
            90,
            "the node to be left",
        )
    finally:
        cluster.kubectl("taint", "node", gpu_node.name, "karpenter.sh/disrupted-")


@pytest.mark.parametrize("reason", ["MIGEnabled", "TimeSliced"])
def test_parts_of_gpus_are_not_reserved(cluster, gpu_node, home, reason):
    sliced = [gpu | {"migSlices": 3} for gpu in gpu_node.read()["gpus"]]
    with gpu_node.changed(**{"MIGEnabled": {"gpus": sliced}, "TimeSliced": {"replicas": 4}}[reason]):
        assert "pool.nodeSelector" in pool_fault(cluster, gpu_node, reason)
        cluster.wait_for(lambda: not reservations(cluster), what="the reservations to go")


def test_a_refused_reservation_shows_on_the_node_the_gpu_and_the_model(cluster, gpu_node, home):
    cluster.kubectl("create", "quota", "no-gpus", "--hard=requests.nvidia.com/gpu=0", "-n", NAMESPACE)
    try:
        cluster.wait_for(
            lambda: cluster.get("quota", "no-gpus", NAMESPACE)["status"]["used"], what="the quota"
        )
        cluster.kubectl("delete", "pods", "-n", NAMESPACE, "-l", RESERVATIONS)
        assert "exceeded quota: no-gpus" in pool_fault(cluster, gpu_node, "ReservationRefused")
        cluster.wait_for(
            lambda: (
                condition(cluster.get("sharedgpus")["items"][0], "Pooled")["reason"] == "ReservationRefused"
            )
        )
        cluster.apply(manifest("m", home, model="pvc://models/small"))
        cluster.wait_for(
            lambda: "no-gpus" in condition(cluster.get("hsmd", "m", home), "Ready")["message"],
            120,
            "the cause",
        )
    finally:
        cluster.kubectl("delete", "quota", "no-gpus", "-n", NAMESPACE)
    wait_for_reason(cluster, home, "m", "Ready", "Ready")
    assert condition(cluster.get("node", gpu_node.name), "HotseatPoolFault")["status"] == "False"
