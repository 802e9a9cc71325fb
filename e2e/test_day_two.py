"""Scaling, drains and upgrades lose no request. Both nodes have a device, an operator and a gateway."""

import shutil

import pytest

from e2e import product
from e2e.product import NAMESPACE, name_of, wait_for_reason
from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = pytest.mark.timeout(900)
CRD = "crd/modeldeployments.hotseat.dev"
EARLIER = "An earlier release said this."


@pytest.fixture(scope="module")
def values(cluster, tmp_path_factory):
    cluster.models.add("small", write_tiny_model(tmp_path_factory.mktemp("small")))
    defaults = {"operator": {"replicas": 2}, "gateway": {"replicas": 2}}
    return product.tiny_pool(cluster, "64Mi", everywhere=True) | defaults


@pytest.fixture(scope="module")
def earlier_chart(tmp_path_factory):
    chart = shutil.copytree(product.CHART, tmp_path_factory.mktemp("earlier") / "hotseat")
    crd = chart / "templates" / "crds" / "modeldeployments.yaml"
    crd.write_text(crd.read_text().replace("More flags for the engine.", EARLIER))
    return chart


@pytest.fixture(scope="module")
def installation(cluster, values, earlier_chart):
    with product.installed(cluster, values, earlier_chart), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        yield namespace


@pytest.fixture
def home(cluster, values, earlier_chart, installation):
    """A namespace in which one replica of `m` serves, under the earlier chart."""
    product.install(cluster, values, earlier_chart)
    product.remove_models(cluster, installation, but="m")
    cluster.wait_for(lambda: len(product.ledger_leases(cluster)) == 2, what="both devices")
    cluster.apply(manifest("m", installation, model="pvc://models/small", replicas=1))
    wait_for_reason(cluster, installation, "m", "Progressing", "Complete")
    product.only_engine(cluster, installation, "m")
    return installation


def nodes_of(cluster, home, name="m"):
    return sorted(pod["spec"].get("nodeName", "") for pod in product.engines(cluster, home, name))


def test_helm_test_passes(cluster, home):
    passed, output = product.helm_test(cluster)
    assert passed, output
    assert "the gateway answers" in output


def test_scaling_a_model_and_draining_a_node_lose_no_request(cluster, home):
    def allowed(namespace):
        return [
            each["status"]["disruptionsAllowed"] for each in cluster.get("pdb", namespace=namespace)["items"]
        ]

    assert allowed(home) == [], "a single replica must not block a drain"
    with under_load(product.client(cluster), "m", tokens=20, pause=0.3):
        cluster.kubectl("scale", "hsmd/m", "--replicas=2", "-n", home)
        wait_for_reason(cluster, home, "m", "Progressing", "Complete")
        assert nodes_of(cluster, home) == ["n1", "n2"]
        cluster.wait_for(lambda: allowed(home) + allowed(NAMESPACE) == [1, 1, 1], what="three budgets")
        assert {pod["spec"]["nodeName"] for pod in product.pods_of(cluster, "gateway")} == {"n1", "n2"}
        try:
            cluster.kubectl("drain", "n2", "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=400s")
            cluster.wait_for(lambda: nodes_of(cluster, home) == ["n1", "n1"], what="a successor on n1")
            wait_for_reason(cluster, home, "m", "Progressing", "Complete")
        finally:
            cluster.kubectl("uncordon", "n2")
        cluster.kubectl("scale", "hsmd/m", "--replicas=1", "-n", home)
        cluster.wait_for(lambda: nodes_of(cluster, home) == ["n1"] and not allowed(home), what="one replica")


def test_an_upgrade_updates_the_crds_and_replaces_one_engine_at_a_time_on_a_gpu(cluster, home, values):
    (node,) = nodes_of(cluster, home)
    beside = {"selector": {"matchLabels": {"hotseat.dev/node": node}}}
    cluster.apply(manifest("other", home, model="pvc://models/small", gpu=beside))
    wait_for_reason(cluster, home, "other", "Ready", "Ready")
    assert EARLIER in cluster.kubectl("get", CRD, "-o", "json")
    old = set(map(name_of, product.engines(cluster, home)))

    def replaced():
        now = set(map(name_of, product.engines(cluster, home)))
        return len(now) == 2 and not now & old

    path = f"/api/v1/namespaces/{home}/pods?watch=1&labelSelector=hotseat.dev/role%3Dengine"
    with (
        product.watched(cluster, path) as versions,
        under_load(product.client(cluster), ["m", "other"], tokens=20, pause=0.5),
    ):
        product.install(cluster, values | {"logFormat": "text"})
        cluster.wait_for(replaced, 400, "both engines to be replaced")
    present, most = set(), 0
    for pod in versions:
        (present.discard if pod["gone"] else present.add)(name_of(pod))
        most = max(most, len(present))
    assert most == 3
    successors = [product.only_engine(cluster, home, name) for name in ("m", "other")]
    assert [pod["spec"]["nodeName"] for pod in successors] == [node, node], "each stays on its GPU"
    assert EARLIER not in cluster.kubectl("get", CRD, "-o", "json")
