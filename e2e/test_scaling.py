"""Autoscaling, and a model's own Service through the gateways, in a cluster with every guard turned on."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from e2e import faults, product
from e2e.product import NAMESPACE, name_of, say, wait_for_reason
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.sabotage import SABOTEUR, Sabotage

pytestmark = pytest.mark.timeout(600)

KEY = "scaling-key"
TO_ZERO = {"minReplicas": 0, "maxReplicas": 3, "targetRequests": 2, "scaleDownAfter": "3s"}
SLOWED = [
    {"name": "PYTHONPATH", "value": "/models/scaling"},
    {"name": "SABOTAGE", "value": "/models/scaling/sabotage.json"},
]
SPEC = {
    "model": "pvc://models/scaling",
    "drainTimeout": "100ms",
    "podTemplate": {"spec": {"containers": [{"name": "engine", "env": SLOWED}]}},
}


@pytest.fixture(scope="module")
def home(cluster, tmp_path_factory):
    """The models `m` and `other` are at zero."""
    folder = write_tiny_model(tmp_path_factory.mktemp("scaling"))
    Sabotage(folder).plan({"sleep": 0.02})
    shutil.copy(SABOTEUR / "sitecustomize.py", folder)
    cluster.models.add("scaling", folder)
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "scaling-keys"}}
    cluster.apply(secret | {"stringData": {"keys": KEY}}, NAMESPACE)
    guards = {"gateway": {"apiKeySecret": "scaling-keys"}, "networkPolicies": {"enabled": True}}
    values = product.tiny_pool(cluster, "128Mi", "128Mi") | guards
    with product.installed(cluster, values), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        cluster.apply([manifest(name, namespace, **SPEC, autoscaling=TO_ZERO) for name in ("m", "other")])
        for name in ("m", "other"):
            wait_for_reason(cluster, namespace, name, "Ready", "Idle")
        yield namespace


def own_service(cluster, home, name="m"):
    api = product.client(cluster, home, name).with_options(api_key=KEY)

    def answers():
        try:
            return api.models.list(timeout=2).data
        except openai.APIConnectionError:
            return None

    cluster.wait_for(answers, what=f"the Service of {name}")
    return api


def until_at_zero(cluster, home):
    wait_for_reason(cluster, home, "m", "Ready", "Idle")
    cluster.wait_for(lambda: not cluster.get("pods", namespace=home)["items"], what="no Pod")


def status(cluster, home, name="m"):
    return cluster.get("hsmd", name, home)["status"]


def test_a_model_at_zero_is_ready_and_listed_and_has_no_pod(cluster, home):
    until_at_zero(cluster, home)
    (card,) = own_service(cluster, home).models.list().data
    assert (card.id, card.task, card.max_model_len > 0) == ("m", "generate", True)
    assert product.condition(cluster.get("hsmd", "m", home), "Ready")["status"] == "True"
    assert status(cluster, home)["sizing"]["pod"] == status(cluster, home, "other")["sizing"]["pod"]


def test_its_service_asks_for_a_key_and_reaches_no_other_model(cluster, home):
    api = own_service(cluster, home)
    with pytest.raises(openai.AuthenticationError):
        say(api.with_options(api_key="wrong"), "m")
    with pytest.raises(openai.NotFoundError):
        say(api.with_options(default_headers={"Host": f"other.{home}.svc"}), f"{home}/other")
    _, routed = cluster.get("networkpolicy", "hotseat-gateway", NAMESPACE)["spec"]["ingress"][0]["ports"]
    assert routed["port"] <= status(cluster, home)["gatewayPort"] <= routed["endPort"]


def test_a_gateway_may_write_only_the_lease_for_wakes(cluster, home):
    def may(verb, what, where=NAMESPACE):
        account = f"--as=system:serviceaccount:{NAMESPACE}:hotseat-gateway"
        answer = cluster.kubectl("auth", "can-i", verb, what, "-n", where, account, check=False)
        return answer.startswith("yes")

    assert may("patch", "leases/hotseat-wakes")
    assert not any(
        [may("patch", "leases/hotseat-operator"), may("create", "leases"), may("patch", "hsmd", home)]
    )


def test_a_request_wakes_it_through_a_change_of_leader_and_it_goes_back_to_zero(cluster, home):
    api, leader = own_service(cluster, home), product.leader(cluster)
    until_at_zero(cluster, home)
    with ThreadPoolExecutor(1) as pool:
        with faults.frozen(faults.main_process(cluster, leader)):
            held = pool.submit(say, api, "m")
            cluster.wait_for(
                lambda: cluster.get("lease", "hotseat-wakes", NAMESPACE)["metadata"]["annotations"],
                what="the gateway's request for a replica",
            )
            cluster.kubectl("delete", "pod", name_of(leader), "-n", NAMESPACE, "--wait=false")
        held.result()
    assert not product.engines(cluster, home, "other")
    until_at_zero(cluster, home)


@pytest.mark.long
def test_streams_at_its_service_outlive_its_pod(cluster, home):
    api, begun = own_service(cluster, home), threading.Event()
    undisturbed = ask(api, 1, tokens=400, stream=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, api, 1, tokens=400, stream=True, on_chunk=lambda count: begun.set())
        assert begun.wait(120)
        pod = name_of(product.only_engine(cluster, home, "m"))
        cluster.kubectl("delete", "pod", pod, "-n", home, "--force", "--grace-period=0")
        assert running.result() == undisturbed


@pytest.mark.long
def test_it_grows_to_one_replica_for_each_gpu_under_load_and_loses_no_request(cluster, home):
    api, done = own_service(cluster, home), threading.Event()

    def keep_asking(seed):
        while not done.is_set():
            assert ask(api, seed, tokens=50).completion_tokens == 50

    def said(reason):
        return any(each["reason"] == reason for each in cluster.get("events", namespace=home)["items"])

    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(keep_asking, range(8))
        try:
            cluster.wait_for(lambda: status(cluster, home)["replicaCount"] == 2, 120, "a second replica")
            wait_for_reason(cluster, home, "m", "Progressing", "Complete")
            cluster.wait_for(lambda: said("NotScaled"), what="the word that a third would not help")
            assert len({tuple(each["gpus"]) for each in status(cluster, home)["replicas"]}) == 2
        finally:
            done.set()
        list(clients)
    until_at_zero(cluster, home)


def keep_listing(api, done):
    """Each request has a connection of its own, and so meets the Service as it is then."""
    while not done.wait(0.05):
        assert api.with_options(default_headers={"Connection": "close"}).models.list(timeout=10).data


@pytest.mark.long
def test_its_service_follows_the_gateways_without_a_refusal(cluster, home):
    api, done = own_service(cluster, home), threading.Event()
    (old,) = product.pods_of(cluster, "gateway")
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(keep_listing, api, done)
        try:
            cluster.kubectl("rollout", "restart", "deployment/hotseat-gateway", "-n", NAMESPACE)
            cluster.wait_for(
                lambda: name_of(old) not in map(name_of, product.pods_of(cluster, "gateway")),
                120,
                "the old gateway to go",
            )
        finally:
            done.set()
        listing.result()


@pytest.mark.long
def test_a_service_in_use_changes_its_routing_without_a_refusal(cluster, home):
    def route(routing):
        cluster.apply(manifest("plain", home, **SPEC, serviceRouting=routing))

    def asks_for_a_key():
        try:
            return not api.with_options(
                api_key="wrong", default_headers={"Connection": "close"}
            ).models.list()
        except openai.AuthenticationError:
            return True

    route("direct")
    wait_for_reason(cluster, home, "plain", "Ready", "Ready")
    api, done = own_service(cluster, home, "plain"), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        listing = pool.submit(keep_listing, api, done)
        try:
            route("gateway")
            cluster.wait_for(lambda: all(asks_for_a_key() for _ in range(10)), what="the gateway alone")
            route("direct")
            cluster.wait_for(lambda: not any(asks_for_a_key() for _ in range(10)), what="the engine alone")
        finally:
            done.set()
            failure = listing.exception()
            cluster.kubectl("delete", "hsmd", "plain", "-n", home)
    assert failure is None


@pytest.mark.long
def test_a_horizontal_pod_autoscaler_scales_a_model_that_has_no_autoscaling(cluster, home):
    """This cluster has no metrics, so it is the autoscaler's lower bound that makes it act."""
    cluster.apply(manifest("by-hpa", home, **SPEC))
    wait_for_reason(cluster, home, "by-hpa", "Ready", "Ready")
    target = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelDeployment", "name": "by-hpa"}
    hpa = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "by-hpa"}}
    try:
        cluster.apply(hpa | {"spec": {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 3}}, home)
        cluster.wait_for(
            lambda: status(cluster, home, "by-hpa")["replicaCount"] == 2, 120, "a second replica"
        )
    finally:
        cluster.kubectl("delete", "hpa,hsmd", "by-hpa", "-n", home)
