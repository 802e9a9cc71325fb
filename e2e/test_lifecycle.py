"""What becomes of tiny models as people and accidents change things. Two of them do not fit together."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from e2e import product
from e2e.product import NAMESPACE, say, wait_for_reason
from hotseat_operator.kube.objects.pod_parts import memory_request
from tests.adapters import write_tiny_adapter
from tests.gitops import verdicts
from tests.models import write_tiny_model
from tests.operator.resources import manifest

CAPACITY = 20 * 2**20

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def installation(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cluster.models.add("tiny", write_tiny_model(folder / "tiny", inner=16384, shards=2))
    cluster.models.add("large", write_tiny_model(folder / "large", inner=65536))
    cluster.models.add("other-family", write_tiny_model(folder / "other-family", model_type="gpt2"))
    cluster.models.add(
        "quantized",
        write_tiny_model(folder / "quantized", quantization_config={"quant_method": "bitsandbytes"}),
    )
    weights = write_tiny_model(folder / "cut-off") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    cluster.models.add("cut-off", weights.parent)
    cluster.models.add("lora", write_tiny_adapter(folder / "lora", inner=16384, rank=1))
    cluster.models.add("dora", write_tiny_adapter(folder / "dora", inner=16384, rank=1, use_dora=True))
    with product.installed(cluster, product.tiny_pool(cluster, "20Mi")), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        deploy(cluster, namespace, "steady")
        yield namespace
        assert product.restarts(cluster, namespace) == 0


@pytest.fixture
def home(cluster, installation):
    """A namespace in which `steady` serves throughout, and nothing else does yet."""
    product.install(cluster, product.tiny_pool(cluster, "20Mi"))
    product.remove_models(cluster, installation, but="steady")
    product.only_engine(cluster, installation, "steady")
    return installation


@pytest.fixture
def gateway(cluster, home):
    return product.client(cluster)


def deploy(cluster, namespace, name, **spec):
    cluster.apply(manifest(name, namespace, **{"model": "pvc://models/tiny"} | spec))
    wait_for_reason(cluster, namespace, name, "Progressing", "Complete")


def pod_names(cluster, namespace, name):
    return [pod["metadata"]["name"] for pod in product.engines(cluster, namespace, name)]


def lease(cluster):
    return product.ledger_leases(cluster)[0]


def wait_until_booked(cluster, home, *names):
    """Until the ledger has these models' Pods, and no others."""

    def agree():
        pods = {f"{home}/{pod}" for name in names for pod in pod_names(cluster, home, name)}
        return len(pods) == len(names) and set(product.ledger(lease(cluster))["replicas"]) == pods

    cluster.wait_for(agree, 120, f"a ledger of {names}")


def test_bad_models_say_why_and_the_good_one_serves_on(cluster, home, gateway):
    cluster.kubectl("create", "service", "clusterip", "taken", "--tcp=80", "-n", home)
    bad = {
        "absent": ({"model": "pvc://models/absent"}, "ModelNotFound", "/models/absent does not exist"),
        "other-family": ({"model": "pvc://models/other-family"}, "UnsupportedArchitecture", "gpt2"),
        "quantized": ({"model": "pvc://models/quantized"}, "UnsupportedQuantization", "bitsandbytes"),
        "cut-off": ({"model": "pvc://models/cut-off"}, "CorruptWeights", "model.safetensors"),
        "large": ({"model": "pvc://models/large"}, "DoesNotFit", "the largest has 20Mi"),
        "no-claim": ({"model": "pvc://nowhere/x"}, "Unschedulable", "nowhere"),
        "no-way-out": ({"model": "hf://org/name"}, "DownloadFailed", "org/name"),
        "bad-flag": ({"model": "pvc://models/tiny", "args": ["--nope"]}, "InvalidArguments", "--nope"),
        "bad-template": ({"podTemplate": {"spec": {"volumez": []}}}, "PodRefused", "volumez"),
        "bad-shape": ({"podTemplate": {"spec": {"containers": {}}}}, "InvalidPodTemplate", "must be a list"),
        "no-match": ({"gpu": {"selector": {"matchLabels": {"a": "b"}}}}, "NoMatchingGPU", "gpu.selector"),
        "taken": ({"replicas": 0}, "ServiceNameTaken", "spec.serviceName"),
    }
    cluster.apply([manifest(name, home, **spec) for name, (spec, *_) in bad.items()])
    for name, (_, reason, words) in bad.items():
        ready = wait_for_reason(cluster, home, name, "Ready", reason)
        assert ready["status"] == "False"
        assert words in ready["message"]
    with pytest.raises(openai.InternalServerError, match="cut off") as refusal:
        say(gateway, "cut-off")
    assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (503, "5")
    say(gateway, "steady")
    assert len(product.engines(cluster, home)) == 1
    warnings = {
        event["reason"]
        for event in cluster.get("events", namespace=home)["items"]
        if event["type"] == "Warning"
    }
    assert {"CorruptWeights", "DoesNotFit"} <= warnings

    cluster.kubectl("delete", "hsmd", *bad, "-n", home)
    assert "ownerReferences" not in cluster.get("service", "taken", home)["metadata"]


def test_a_changed_spec_is_followed_and_a_bad_one_leaves_the_old_pod_serving(cluster, home, gateway):
    deploy(cluster, home, "changing", maxModelLen=128)
    first = pod_names(cluster, home, "changing")
    text = say(gateway, "changing")

    deploy(cluster, home, "changing", maxModelLen=128, sharing={"maxWait": "1s"}, serviceName="renamed")
    assert pod_names(cluster, home, "changing") == first, "these need no new Pod"
    services = cluster.get("services", namespace=home, selector="hotseat.dev/model=changing")["items"]
    assert [service["metadata"]["name"] for service in services] == ["renamed"]

    cluster.apply(manifest("changing", home, model="pvc://models/cut-off"))
    assert wait_for_reason(cluster, home, "changing", "Progressing", "CorruptWeights")["status"] == "False"
    assert say(gateway, "changing") == text
    row = cluster.kubectl("get", "hsmd", "changing", "-n", home, "--no-headers").split()
    assert {"True", "CorruptWeights", "Stuck"} <= set(row)
    assert verdicts(cluster.get("hsmd", "changing", home)) == ("Degraded", "Failed")

    cluster.kubectl("delete", "pod", *first, "-n", home)
    assert say(gateway, "changing") == text, "the last working revision replaces it"
    first = pod_names(cluster, home, "changing")

    cluster.apply(manifest("changing", home, model="pvc://models/tiny", gpu={"minMemory": "200Gi"}))
    wait_for_reason(cluster, home, "changing", "Progressing", "DoesNotFit")
    say(gateway, "steady")
    assert say(gateway, "changing") == text, "the old Pod still gets its turns"

    cluster.apply(manifest("changing", home, model="pvc://models/tiny", maxModelLen=256))

    def replaced():
        assert say(gateway, "changing") == text
        return first[0] not in pod_names(cluster, home, "changing")

    cluster.wait_for(replaced, 180, "the old Pod to go")
    assert cluster.get("hsmd", "changing", home)["status"]["maxModelLen"] == 256
    for resource in (cluster.get("hsmd", "changing", home), *cluster.get("sharedgpus")["items"]):
        assert verdicts(resource) == ("Healthy", "Current")

    cluster.kubectl("scale", "hsmd", "changing", "--replicas=0", "-n", home)
    wait_for_reason(cluster, home, "changing", "Ready", "ScaledToZero")
    cluster.kubectl("delete", "hsmd", "changing", "-n", home)
    wait_until_booked(cluster, home, "steady")
    cluster.wait_for(
        lambda: "changing" not in cluster.kubectl("get", "sharedgpus"), 10, "HOLDER to drop the deleted Pod"
    )


@pytest.mark.long
def test_a_min_memory_that_no_request_could_use_is_said_to_be_lowered(cluster, home):
    deploy(cluster, home, "modest", gpu={"minMemory": "20Mi"}, maxModelLen=16, args=["--max-num-seqs=1"])
    said = "gpu.minMemory of model modest is lowered from 20Mi"
    assert said in " ".join(product.hotseat(cluster, "status").stdout.split())
    events = cluster.get("events", namespace=home)["items"]
    assert [said in event["message"] for event in events if event["reason"] == "MinMemoryLowered"] == [True]


@pytest.mark.long
def test_hotseat_logs_follows_a_model_from_pod_to_pod_until_it_is_deleted(cluster, home):
    deploy(cluster, home, "logged")
    first = product.only_engine(cluster, home, "logged")
    name = product.name_of(first)
    own = [f"[{name}] {line}" for line in cluster.kubectl("logs", name, "-n", home).splitlines()]
    assert own and product.hotseat(cluster, "logs", f"{home}/logged").stdout.splitlines()[: len(own)] == own
    assert "model absent is not found" in product.hotseat(cluster, "logs", "absent", "-n", home).stderr
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(product.hotseat, cluster, "logs", "logged", "-f", "-n", home)
        deploy(cluster, home, "logged", maxModelLen=128)
        second = product.name_of(product.only_engine(cluster, home, "logged", other_than=first))
        cluster.kubectl("delete", "hsmd", "logged", "-n", home)
    lines = following.result().stdout.splitlines()
    assert following.result().returncode == 0, following.result().stderr
    assert {f"[{name}]", f"[{second}]"} <= {line.split()[0] for line in lines}
    assert [lines.count(line) for line in own] == list(map(own.count, own)), "no line comes twice"


def test_adapters_come_and_go_in_the_same_pod_and_a_bad_one_fails_alone(cluster, home, gateway):
    before, text = product.only_engine(cluster, home, "steady"), say(gateway, "steady")
    sources = {"lora": "pvc://models/lora", "dora": "pvc://models/dora", "no-claim": "pvc://nowhere/x"}
    try:
        deploy(
            cluster, home, "steady", adapters=[{"name": name, "model": at} for name, at in sources.items()]
        )
        cluster.wait_for(lambda: "lora" in [card.id for card in gateway.models.list()], 20, "the gateway")
        assert say(gateway, "lora") == say(product.client(cluster, home, "steady"), "lora") != text
        assert say(gateway, "steady") == text
        with pytest.raises(openai.InternalServerError, match="use_dora"):
            say(gateway, "dora")
        model = cluster.get("hsmd", "steady", home)
        reasons = [adapter.get("reason") for adapter in model["status"]["adapters"]]
        assert reasons == [None, "UnsupportedAdapter", "VolumeNotFound"]
        assert product.condition(model, "Degraded")["reason"] == "AdapterFailed"
    finally:
        deploy(cluster, home, "steady")
    cluster.wait_for(lambda: "lora" not in [card.id for card in gateway.models.list()], 20, "the gateway")
    assert say(gateway, "steady") == text
    (after,) = product.engines(cluster, home, "steady")
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    assert memory_request(after) > memory_request(before)


@pytest.mark.parametrize("how", [[], ["--force", "--grace-period=0"]], ids=["gracefully", "by force"])
def test_a_deleted_pod_is_replaced_and_its_booking_freed(cluster, home, gateway, how):
    text = say(gateway, "steady")
    (old,) = pod_names(cluster, home, "steady")
    with product.every_lease(cluster) as leases:
        cluster.kubectl("delete", "pod", old, "-n", home, *how)
        assert say(gateway, "steady") == text
        wait_until_booked(cluster, home, "steady")
    assert pod_names(cluster, home, "steady") != [old]
    assert max(map(product.booked, leases)) <= CAPACITY


def test_the_agent_sees_which_pods_still_have_processes(cluster, home):
    uids = [product.engines(cluster, home, "steady")[0]["metadata"]["uid"], "no-such-pod"]
    script = f"from hotseat_operator.kube.programs.processes import *; print(*without_processes({uids}))"
    answer = cluster.kubectl(
        "exec", "daemonset/hotseat-agent", "-n", NAMESPACE, "--", "python3", "-c", script
    )
    assert answer.split() == ["no-such-pod"]


def test_swaps_go_on_after_a_lost_lease_and_a_new_operator_and_a_delete_cleans_up(cluster, home, gateway):
    deploy(cluster, home, "second")
    pods = [product.only_engine(cluster, home, name) for name in ("second", "steady")]
    cluster.kubectl("delete", "leases", "--all", "-n", NAMESPACE)
    for name in ("steady", "second"):
        say(gateway, name)
    before = product.ledger(lease(cluster))

    cluster.kubectl(
        "delete", "pod", "-n", NAMESPACE, "-l", "app.kubernetes.io/component=operator", "--timeout=20s"
    )
    for name in ("second", "steady", "second"):
        say(gateway, name)
    after = product.ledger(lease(cluster))
    assert (after["origin"], after["term"]) == (before["origin"], before["term"] + 1)
    assert product.engines(cluster, home) == pods

    cluster.kubectl("delete", "hsmd", "second", "-n", home)
    wait_until_booked(cluster, home, "steady")
    leftovers = ["get", "pods,services", "-n", home, "-l", "hotseat.dev/model=second", "-o", "name"]
    cluster.wait_for(lambda: not cluster.kubectl(*leftovers), what="its Pod and Service to go")
    with pytest.raises(openai.NotFoundError, match="steady"):
        say(gateway, "second")


def test_a_pod_that_its_node_rejects_shows_why_and_is_not_made_again_at_once(cluster, home):
    refused = {"spec": {"securityContext": {"sysctls": [{"name": "net.core.somaxconn", "value": "1024"}]}}}
    cluster.apply(manifest("rejected", home, model="pvc://models/tiny", podTemplate=refused))
    assert (
        "forbidden sysctl" in wait_for_reason(cluster, home, "rejected", "Ready", "SizingFailed")["message"]
    )
    assert cluster.get("hsmd", "rejected", home)["status"]["sizing"]["failures"] <= 2


def test_an_idle_cluster_sees_no_writes(cluster, home):
    def versions():
        ours = json.loads(cluster.kubectl("get", "hotseat", "-A", "-o", "json"))["items"]
        return [each["metadata"]["resourceVersion"] for each in [*ours, lease(cluster)]]

    def still():
        before = versions()
        time.sleep(6)
        return versions() == before

    cluster.wait_for(still, 40, "six quiet seconds")
    assert product.restarts(cluster, NAMESPACE) == 0


def test_the_gateway_follows_its_secret_without_a_restart_and_is_closed_without_one(cluster, home):
    product.install(cluster, product.tiny_pool(cluster, "20Mi") | {"gateway": {"apiKeySecret": "keys"}})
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
        say(product.client(cluster).with_options(api_key="second-sesame"), "steady")
    finally:
        cluster.kubectl("delete", "secret", "keys", "-n", NAMESPACE, check=False)
    assert (cluster.kubectl("get", *pods, "-o", "name"), product.restarts(cluster, NAMESPACE)) == (pod, 0)
    assert "sesame" not in cluster.kubectl("logs", pod.strip(), "-n", NAMESPACE)
