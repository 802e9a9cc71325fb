"""Slips in the chart's values take no model down, and the status names each."""

import pytest

from e2e import product
from e2e.product import NAMESPACE, condition, name_of, serves_on, wait_for_reason
from tests.gitops import flux
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = [pytest.mark.timeout(600), pytest.mark.long]
TYPO = {"nodeSelector": {"nvidia.com/gpu.presnet": True}}


@pytest.fixture(scope="module")
def home(cluster, gpu_node, tmp_path_factory):
    """A namespace with the model `m`, under an install whose selector has never matched."""
    cluster.models.add("small", write_tiny_model(tmp_path_factory.mktemp("small")))
    with product.installed(cluster, product.gpu_pool(cluster, **TYPO)), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        cluster.apply(manifest("m", namespace, model="pvc://models/small"))
        yield namespace


def test_a_selector_that_never_matched_and_a_missing_runtime_class_are_named(cluster, home):
    assert "gpu.presnet" in wait_for_reason(cluster, home, "m", "Ready", "NoMatchingNode")["message"]
    missing = {"gpu": {"injection": "runtimeClass", "runtimeClassName": "nvida"}}
    product.install(cluster, product.gpu_pool(cluster) | missing, agents=False)
    assert "nvida" in wait_for_reason(cluster, home, "m", "Ready", "RuntimeClassMissing")["message"]


def test_a_selector_that_suddenly_matches_nothing_holds_the_pool(cluster, gpu_node, home):
    def agents():
        return [pod["metadata"]["ownerReferences"][0]["kind"] for pod in product.pods_of(cluster, "agent")]

    product.install(cluster, product.gpu_pool(cluster))
    pod, _ = serves_on(cluster, home, "m")
    product.wait_until_reserved(cluster, len(gpu_node.uuids))
    product.install(cluster, product.gpu_pool(cluster, **TYPO))
    assert "gpu.presnet" in wait_for_reason(cluster, home, "m", "Degraded", "PoolHeld")["message"]
    assert name_of(serves_on(cluster, home, "m")[0]) == name_of(pod)
    assert len(product.reserved(cluster)) == len(gpu_node.uuids)
    assert "the pool is held" in product.hotseat(cluster, "status").stdout

    cluster.wait_for(lambda: agents() == ["Deployment"], what="the operator's own agent")
    cluster.kubectl("delete", "pod", name_of(pod), "-n", home)
    pod, gpu = serves_on(cluster, home, "m", other_than=pod)
    assert (condition(gpu, "Healthy")["status"], condition(gpu, "Pooled")["reason"]) == ("True", "PoolHeld")
    passed, output = product.helm_test(cluster)
    assert (passed, "the pool is held" in output) == (False, True)

    product.install(cluster, product.gpu_pool(cluster))
    wait_for_reason(cluster, home, "m", "Degraded", "AsExpected")
    cluster.wait_for(lambda: agents() == ["DaemonSet"], what="the DaemonSet's agent alone")
    assert name_of(serves_on(cluster, home, "m")[0]) == name_of(pod)


def test_the_status_says_when_no_operator_leads(cluster, home):
    def is_said():
        return "no operator leads" in product.hotseat(cluster, "status").stdout

    assert not is_said()
    cluster.release = None
    cluster.kubectl("scale", "deployment/hotseat-operator", "--replicas=0", "-n", NAMESPACE)
    cluster.wait_for(is_said, what="the warning")
    (gateway,) = product.pods_of(cluster, "gateway")
    port = gateway["spec"]["containers"][0]["ports"][0]["containerPort"]
    cluster.wait_for(lambda: "no operator leads" in product.fetch(cluster, gateway, port, "/status"))
    cluster.apply(manifest("unseen", home))
    assert flux(cluster.get("hsmd", "unseen", home)) == "InProgress"
