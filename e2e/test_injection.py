"""With default values an engine gets its GPU however NVIDIA's software is set up. `test_gpus` has CDI on."""

import pytest

from e2e import product
from e2e.product import NAMESPACE, name_of, serves_on
from e2e.standins.cdi import DEVICE_KIND, MANAGEMENT_KIND
from tests.models import write_tiny_model
from tests.operator.resources import manifest

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def home(cluster, gpu_node, namespace, tmp_path):
    """A tenant's namespace, in a cluster without Hotseat."""
    cluster.models.add("small", write_tiny_model(tmp_path))
    cluster.give_models(namespace)
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    with gpu_node.changed():
        yield namespace
        product.remove(cluster)


def install_and_serve(cluster, home):
    product.install(cluster, product.gpu_pool(cluster))
    cluster.apply(manifest("m", home, model="pvc://models/small"))
    return serves_on(cluster, home, "m")


def visible_devices(pod):
    variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    return variables["NVIDIA_VISIBLE_DEVICES"]


def test_an_engine_gets_its_gpu_with_cdi_off_and_after_it_is_turned_on(cluster, gpu_node, home):
    gpu_node.set(stack="legacy")
    before = product.doctor(cluster)
    assert before["probe"].endswith("as with gpu.injection=runtimeClass\n")
    assert all(lines.startswith("ok: ") for lines in before.values()), before
    pod, gpu = install_and_serve(cluster, home)
    assert (pod["spec"]["runtimeClassName"], visible_devices(pod)) == ("nvidia", gpu["status"]["uuid"])

    gpu_node.set(stack="cdi")
    cluster.kubectl("delete", "pod", name_of(pod), "-n", home, "--wait=false")
    cluster.wait_for(
        lambda: cluster.get("sharedgpu", name_of(gpu))["status"]["injection"]["method"] == "runtimeClassCdi",
        what="the node to be probed again",
    )
    cluster.wait_for(lambda: DEVICE_KIND in visible_devices(product.only_engine(cluster, home, "m")))
    pod, gpu = serves_on(cluster, home, "m")
    assert visible_devices(pod) == f"{DEVICE_KIND}={gpu['status']['uuid']}"


def test_with_the_nri_plugin_only_hotseats_namespace_needs_management_devices(cluster, gpu_node, home):
    gpu_node.set(stack="nri")
    before = product.doctor(cluster)
    assert before["probe"].endswith("as with gpu.injection=cdi\n")
    assert before["agent"].startswith("failed: ")
    assert f"add {NAMESPACE} to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES" in before["agent"]

    gpu_node.set(managementNamespaces=[NAMESPACE])
    pod, gpu = install_and_serve(cluster, home)
    annotations = pod["metadata"]["annotations"]
    assert annotations["nvidia.cdi.k8s.io/container.engine"] == f"{DEVICE_KIND}={gpu['status']['uuid']}"
    assert "runtimeClassName" not in pod["spec"]
    assert MANAGEMENT_KIND not in str(pod)
    passed, output = product.helm_test(cluster)
    assert passed, output


@pytest.mark.long
def test_the_released_default_works_with_cdi_off_and_fails_helm_test_with_it_on(cluster, gpu_node, home):
    gpu_node.set(stack="legacy")
    product.install(cluster, product.gpu_pool(cluster) | {"gpu": {"injection": "runtimeClass"}})
    passed, output = product.helm_test(cluster)
    assert passed, output

    gpu_node.set(stack="cdi")
    passed, output = product.helm_test(cluster)
    assert not passed
    assert f"unresolvable CDI devices {MANAGEMENT_KIND}=GPU-" in output
    assert "Set gpu.injection=auto" in output


@pytest.mark.long
def test_an_upgrade_can_leave_auto_and_name_another_runtime_class(cluster, gpu_node, home):
    def agents_class_becomes(name):
        cluster.wait_for(
            lambda: [pod["spec"]["runtimeClassName"] for pod in product.pods_of(cluster, "agent")] == [name]
        )

    product.install(cluster, product.gpu_pool(cluster))
    agents_class_becomes("nvidia")
    by_hand = {"gpu": {"injection": "runtimeClassCdi", "runtimeClassName": "nvidia-cdi"}}
    product.install(cluster, product.gpu_pool(cluster) | by_hand)
    agents_class_becomes("nvidia-cdi")


def test_the_doctor_names_the_setting_of_a_toolkit_like_bottlerockets(cluster, gpu_node, home):
    gpu_node.set(stack="bottlerocket")
    checks = product.doctor(cluster)
    assert checks["reservations"].startswith("ok: ")
    assert checks["probe"].startswith("failed: ")
    assert "envvar-when-unprivileged" in checks["probe"]
