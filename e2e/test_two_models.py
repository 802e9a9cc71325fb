"""The README's example: two real models that do not fit together take turns on one device."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from e2e import product
from e2e.product import NAMESPACE, ROOT, say
from tests.processes import run

CAPACITY = 900 * 2**20
NAMES = ["smol-135m", "smol-360m"]
QUESTION = "What is the capital of France?"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def leases(cluster):
    with (
        product.installed(cluster, product.cpu_pool(cluster, "900Mi")),
        product.every_lease(cluster) as versions,
    ):
        yield versions


@pytest.fixture(scope="module")
def models(cluster, leases):
    """The namespace in which both are ready."""
    with cluster.namespace() as namespace:
        manifests = list(yaml.safe_load_all((ROOT / "examples" / "two-models.yaml").read_text()))
        for manifest in manifests:
            manifest["spec"]["model"] = cluster.model_ref(
                namespace, manifest["spec"]["model"].rpartition("/")[2]
            )
        cluster.apply(manifests, namespace)
        cluster.kubectl("wait", "--for=condition=Ready", "hsmd", "--all", "-n", namespace, "--timeout=600s")
        # kube-proxy takes a moment to follow a Pod that has just become ready.
        for name in NAMES:
            cluster.wait_for(
                lambda name=name: product.answers(cluster, namespace, name), what=f"Service {name}"
            )
        yield namespace


def lease(cluster):
    (only,) = product.ledger_leases(cluster)
    return only


def test_each_service_and_the_gateway_answer_and_the_lease_shows_the_turns(cluster, models):
    gateway = product.client(cluster)
    pods = {name: product.engines(cluster, models, name)[0]["metadata"] for name in NAMES}
    say(gateway, NAMES[-1])
    texts = {name: set() for name in NAMES}
    for through_gateway in (False, True, False, True):
        for name in NAMES:
            turns = lease(cluster)["spec"]["leaseTransitions"]
            texts[name].add(
                say(gateway if through_gateway else product.client(cluster, models, name), name, QUESTION, 12)
            )
            spec = lease(cluster)["spec"]
            assert (spec["holderIdentity"], spec["leaseTransitions"]) == (
                f"{models}/{pods[name]['name']}",
                turns + 1,
            )
    for name in NAMES:
        (text,) = texts[name]
        assert "Paris" in text
        after = product.engines(cluster, models, name)[0]["metadata"]
        assert after["resourceVersion"] == pods[name]["resourceVersion"], "a swap changes no Pod"


def test_streams_to_both_at_once_all_end_whole(cluster, models):
    def stream(name):
        chunks = product.client(cluster).completions.create(
            model=name,
            prompt="Once upon a time",
            max_tokens=24,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        return list(chunks)[-1].usage.completion_tokens

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(stream, NAMES * 8)) == [24] * 16


def test_kubectl_and_hotseat_status_show_who_holds_the_device(cluster, models):
    say(product.client(cluster), NAMES[0])

    def states():
        rows = [line.split() for line in cluster.kubectl("get", "hsmd", "-n", models).splitlines()]
        assert rows[0] == ["NAME", "MODEL", "READY", "STATE", "GPU", "REASON", "AGE"]
        return [row[2:4] for row in rows[1:]]

    cluster.wait_for(lambda: states() == [["True", "Awake"], ["True", "Asleep"]], what="the columns")
    cluster.wait_for(lambda: f"{models}/{NAMES[0]}" in cluster.kubectl("get", "sgpu"), what="the holder")
    target = ["--kubeconfig", cluster.kubeconfig, "--context", cluster.context]
    shown = run("hotseat", "status", "-o", "json", *target)
    assert shown.returncode == 0, shown.stderr
    status = json.loads(shown.stdout)
    (gpu,) = status["gpus"]
    assert (gpu["name"], gpu["capacityBytes"]) == (lease(cluster)["metadata"]["name"], CAPACITY)
    assert [model["replicas"][0]["gpus"] for model in status["models"] if model["ready"]] == [
        [gpu["name"]]
    ] * 2
    assert {"Placed", "Ready"} <= {
        event["reason"] for event in cluster.get("events", namespace=models)["items"]
    }
    assert cluster.get("hsmd", NAMES[0], models)["status"]["url"] == f"http://{NAMES[0]}.{models}.svc/v1"


def test_bookings_never_passed_capacity_and_no_pod_restarted(cluster, models, leases):
    for name in NAMES:
        say(product.client(cluster), name)
    assert CAPACITY * 0.9 < max(map(product.booked, leases)) <= CAPACITY
    assert len({version["spec"].get("holderIdentity") for version in leases} - {None}) == 2
    assert product.restarts(cluster, NAMESPACE, models) == 0


def test_the_gateway_follows_its_secret_without_a_restart_and_is_closed_without_one(cluster, models):
    """It comes last, since it leaves the gateway closed."""
    product.install(cluster, product.cpu_pool(cluster, "900Mi") | {"gateway": {"apiKeySecret": "keys"}})
    pods = ["pods", "-n", NAMESPACE, "--selector=app.kubernetes.io/component=gateway"]
    cluster.wait_for(
        lambda: len(cluster.kubectl("get", *pods, "-o", "name").split()) == 1, what="one gateway"
    )
    pod = cluster.kubectl("get", *pods, "-o", "name")

    def admits(key):
        try:
            return bool(product.client(cluster).with_options(api_key=key).models.list().data)
        except openai.AuthenticationError:
            return False

    assert not admits("none")
    try:
        for key in ("first-sesame", "second-sesame"):
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
            cluster.apply(secret | {"stringData": {"team": f"{key}\n"}}, NAMESPACE)
            # A change to the Pod has kubelet renew its volumes now, and not within a minute.
            cluster.kubectl("annotate", *pods, "--overwrite", f"nudge={key[:5]}")
            cluster.wait_for(lambda key=key: admits(key), 180, "the new key to count")
        assert not admits("first-sesame")
        say(product.client(cluster).with_options(api_key="second-sesame"), NAMES[0])
    finally:
        cluster.kubectl("delete", "secret", "keys", "-n", NAMESPACE, check=False)
    assert (cluster.kubectl("get", *pods, "-o", "name"), product.restarts(cluster, NAMESPACE)) == (pod, 0)
    assert "sesame" not in cluster.kubectl("logs", pod.strip(), "-n", NAMESPACE)
