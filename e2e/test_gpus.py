"""Stand-in GPUs are published, reserved, and given to engines by UUID. The engines compute on the CPU."""

import json
from contextlib import contextmanager

import pytest

from e2e import product
from e2e.product import NAMESPACE, condition, name_of, reserved, serves_on, wait_for_reason
from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.resources import manifest

MiB = 2**20

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def installation(cluster, gpu_node, tmp_path_factory):
    cluster.models.add("small", write_tiny_model(tmp_path_factory.mktemp("small")))
    with product.installed(cluster, product.gpu_pool(cluster)), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        yield namespace


@pytest.fixture
def home(cluster, gpu_node, installation):
    """The models' namespace, under default values and with every GPU reserved."""
    product.install(cluster, product.gpu_pool(cluster))
    product.wait_until_reserved(cluster, len(gpu_node.uuids))
    return installation


def deploy(cluster, home, **spec):
    """The Pod and the GPU of model `m`, once it follows this spec."""
    cluster.apply(manifest("m", home, model="pvc://models/small", **spec))
    wait_for_reason(cluster, home, "m", "Progressing", "Complete")
    return serves_on(cluster, home, "m")


@contextmanager
def cordoned(cluster, gpu):
    def cordon(state):
        patch = json.dumps({"spec": {"unschedulable": state}})
        cluster.kubectl("patch", "sharedgpu", name_of(gpu), "--type=merge", "-p", patch)

    cordon(True)
    try:
        yield
    finally:
        cordon(False)


def test_each_gpu_is_published_and_kept_from_other_workloads(cluster, gpu_node, home, namespace):
    gpus = reserved(cluster)
    assert set(gpus) == set(gpu_node.uuids)
    for uuid, gpu in gpus.items():
        assert gpu["metadata"]["name"] == f"{gpu_node.name}-{uuid[4:12]}"
        assert gpu["metadata"]["labels"]["hotseat.dev/node"] == gpu_node.name
        assert gpu["status"]["capacityBytes"] == (4096 - 64 - 512) * MiB
        assert (condition(gpu, "Healthy")["status"], condition(gpu, "Cordoned")["status"]) == (
            "True",
            "False",
        )
        assert product.ledger(cluster.get("lease", gpu["metadata"]["name"], NAMESPACE))["format"] == 1
    container = {
        "name": "c",
        "image": cluster.images.operator,
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "outsider"},
            "spec": {"containers": [container]},
        },
        namespace,
    )
    refusal = cluster.wait_for(lambda: condition(cluster.get("pod", "outsider", namespace), "PodScheduled"))
    assert "Insufficient nvidia.com/gpu" in refusal["message"]


def test_an_engine_is_tied_to_its_gpu_and_leaves_when_that_is_cordoned(cluster, gpu_node, home):
    chosen = name_of(reserved(cluster)[gpu_node.uuids[1]])
    cluster.kubectl("label", "sharedgpu", chosen, "team=blue")
    pod, gpu = deploy(cluster, home, gpu={"selector": {"matchLabels": {"team": "blue"}}})
    assert name_of(gpu) == chosen
    assert (pod["spec"]["nodeName"], pod["spec"]["runtimeClassName"]) == (gpu_node.name, "nvidia")
    assert "nvidia.com/gpu" not in str(pod["spec"]["containers"][0]["resources"])

    cluster.apply(manifest("m", home, model="pvc://models/small"))
    with cordoned(cluster, gpu):
        pod, gpu = serves_on(cluster, home, "m", other_than=pod)
        assert gpu["status"]["uuid"] == gpu_node.uuids[0]
        assert condition(cluster.get("sharedgpu", chosen), "Cordoned")["status"] == "True"


def test_a_resized_pool_and_a_lost_reservation_lose_no_request(cluster, home):
    """The pool of one has nowhere else for the model, while its reservation is made again."""
    pod, _ = deploy(cluster, home)
    by_hand = {"gpu": {"injection": "runtimeClassCdi"}}
    with under_load(product.client(cluster), "m", tokens=20, pause=0.3):
        product.install(cluster, product.gpu_pool(cluster, gpusPerNode=1) | by_hand)
        product.wait_until_reserved(cluster, 1)
        pod, gpu = serves_on(cluster, home, "m", other_than=pod)
        assert list(reserved(cluster)) == [gpu["status"]["uuid"]]
        assert "injection" not in gpu["status"], "nothing is probed where a value says how"

        cluster.kubectl("delete", "pod", gpu["status"]["reservation"], "-n", NAMESPACE)
        serves_on(cluster, home, "m", other_than=pod)


def test_an_uninstall_stops_the_engines_and_frees_the_gpus_and_leaves_nothing_stuck(cluster, installation):
    home = installation
    if cluster.release is None:
        product.install(cluster, product.gpu_pool(cluster))
    deploy(cluster, home)
    cluster.release = None
    cluster.helm("uninstall", "hotseat", "-n", NAMESPACE)
    assert not cluster.get("pods", namespace=home)["items"]
    model = cluster.get("hsmd", "m", home)
    assert (condition(model, "Ready")["status"], condition(model, "Ready")["reason"]) == (
        "False",
        "Uninstalled",
    )
    cluster.wait_for(
        lambda: not cluster.get("pods", namespace=NAMESPACE)["items"], what="the reservations to go"
    )
    assert not cluster.get("pods", namespace=home)["items"]
    assert "was uninstalled" in cluster.get("hsmd", "m", home)["status"]["message"]
    assert not reserved(cluster)
    assert {condition(gpu, "Pooled")["reason"] for gpu in cluster.get("sharedgpus")["items"]} == {
        "Uninstalled"
    }
    assert "no operator leads" in product.hotseat(cluster, "status").stdout
    assert not any(each["metadata"].get("finalizers") for each in cluster.get("hotseat")["items"])
    cluster.kubectl("delete", "hsmd", "m", "-n", home, "--cascade=foreground", "--timeout=60s")
