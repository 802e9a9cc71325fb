"""Two tenants share an installation with every guard turned on. A third namespace is not watched."""

import json
import urllib.error
import urllib.request

import openai
import pytest

from e2e import faults, product
from e2e.product import NAMESPACE, name_of, say, wait_for_reason
from tests import batching
from tests.collector import collecting
from tests.flood import assert_passes_a_flood
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.postgres import running_postgres
from tests.standins.hub import COMMIT, TOKEN, hub

pytestmark = pytest.mark.timeout(600)

PROXY_PORT, COLLECTOR_PORT = 3128, 4318
UID = 1000680000
CACHE = "hotseat-model-cache"


@pytest.fixture(scope="module")
def postgres(cluster, tmp_path_factory):
    if cluster.is_outside:
        pytest.skip("only the harness's own cluster can reach a stand-in hub and a database")
    with running_postgres(tmp_path_factory.mktemp("postgres"), faults.API_ADDRESS) as server:
        yield server


@pytest.fixture(scope="module")
def tenants(cluster, postgres):
    with cluster.namespace("blue") as blue, cluster.namespace("red") as red:
        cluster.kubectl("label", "namespace", blue, red, "pod-security.kubernetes.io/enforce=restricted")
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        keys = f"blue-key namespaces={blue}\nred-key namespaces={red}\nadmin-key name=admin\n"
        keys += f"jobs-key name=jobs namespaces={blue}\n"
        cluster.apply(secret("store", url=postgres.url()), NAMESPACE)
        cluster.apply(secret("tenant-keys", keys=keys), NAMESPACE)
        values = {
            "watchNamespaces": [blue, red],
            "caps": {"maxPriority": 5, "maxAlwaysAwake": 0, "namespaces": {red: {"maxPriority": 50}}},
            "hub": {
                "endpoint": "http://mirror.invalid",
                "proxy": f"http://{faults.API_ADDRESS}:{PROXY_PORT}",
            },
            "modelCache": {
                "enabled": True,
                "size": "1Gi",
                "storageClassName": "",
                "accessMode": "ReadWriteOnce",
            },
            "networkPolicies": {"enabled": True},
            "podSecurityContext": {"runAsUser": UID},
            "gateway": {"apiKeySecret": "tenant-keys"},
            "store": {"databaseSecret": "store"},
            "tracing": {"endpoint": f"http://{faults.API_ADDRESS}:{COLLECTOR_PORT}"},
        }
        with product.installed(cluster, product.tiny_pool(cluster, "64Mi", everywhere=True) | values):
            yield blue, red


@pytest.fixture(scope="module")
def sent(cluster, tenants, tmp_path_factory):
    """The files that the hub has sent, once blue's `chat` is ready. Its first try finds the proxy down."""
    blue, _ = tenants
    folder = f"/var/lib/cache-of-{blue}"
    faults.on_node("n2", "install", "-d", "-m", "777", folder)
    on_n2 = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n2"]}]}
    volume, _ = cluster.models.manifests(cluster.get("namespace", blue))
    volume["spec"] |= {
        "accessModes": ["ReadWriteOnce"],
        "claimRef": {"namespace": blue, "name": CACHE},
        "hostPath": {"path": folder},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_n2]}},
    }
    cluster.apply(volume)
    cluster.apply(secret("hf", HF_TOKEN=TOKEN), blue)
    spec = {
        "model": "hf://org/gated",
        "hfTokenSecretRef": {"name": "hf"},
        "podTemplate": {"spec": {"securityContext": {"runAsUser": UID + 1}}},
        "sharing": {"priority": 9, "alwaysAwake": True},
    }
    cluster.apply(manifest("chat", blue, **spec))
    assert "mirror.invalid" in wait_for_reason(cluster, blue, "chat", "Ready", "DownloadFailed")["message"]
    with hub(write_tiny_model(tmp_path_factory.mktemp("hub")), (faults.API_ADDRESS, PROXY_PORT)) as (
        _,
        files,
    ):
        wait_for_reason(cluster, blue, "chat", "Ready", "Ready")
        yield files


@pytest.fixture(autouse=True)
def only_blues_chat(cluster, tenants):
    product.remove_models(cluster, tenants[0], but="chat")
    product.remove_models(cluster, tenants[1])


def secret(name, **entries):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries}


def api(cluster, key):
    return product.client(cluster).with_options(api_key=key)


def engine(cluster, tenants):
    return product.only_engine(cluster, tenants[0], "chat")


def test_weights_come_through_a_mirror_and_a_proxy_and_stay_in_the_namespaces_cache(cluster, tenants, sent):
    blue, red = tenants
    text, first = say(api(cluster, "blue-key"), "chat"), engine(cluster, tenants)
    assert cluster.get("hsmd", "chat", blue)["status"]["resolvedRevision"] == COMMIT
    assert first["spec"]["nodeName"] == "n2", "only n2 has the cache's volume"
    cluster.kubectl("delete", "pod", name_of(first), "-n", blue)
    assert say(api(cluster, "blue-key"), "chat") == text
    assert sent.count("model.safetensors") == 1

    cluster.apply(manifest("same", red, model="hf://org/gated"))
    wait_for_reason(cluster, red, "same", "Ready", "Unschedulable")
    assert cluster.get("pvc", CACHE, red)["status"]["phase"] == "Pending", "red has a claim of its own"


def test_engines_believe_the_gateway_so_that_a_light_key_passes_another_keys_flood(cluster, tenants, sent):
    assert_passes_a_flood(api(cluster, "blue-key"), api(cluster, "admin-key"), model=f"{tenants[0]}/chat")


def test_a_volume_that_no_gpus_node_can_reach_is_named(cluster, tenants, sent):
    cluster.apply(manifest("far", tenants[0], gpu={"selector": {"matchLabels": {"hotseat.dev/node": "n1"}}}))
    assert CACHE in wait_for_reason(cluster, tenants[0], "far", "Ready", "VolumeOutOfReach")["message"]


def test_the_caps_hold_and_say_so(cluster, tenants, sent):
    message = wait_for_reason(cluster, tenants[0], "chat", "Degraded", "Capped")["message"]
    assert "priority counts as 5" in message
    assert "alwaysAwake is ignored" in message
    assert "alwaysAwake" not in engine(cluster, tenants)["metadata"]["annotations"]["hotseat.dev/bounds"]


def test_a_tenant_can_neither_reach_nor_capture_anothers_model(cluster, tenants, sent):
    blue, red = tenants
    text = say(api(cluster, "blue-key"), "chat")
    with pytest.raises(openai.NotFoundError):
        say(api(cluster, "red-key"), f"{blue}/chat")
    cluster.apply(manifest("chat", red, model="/none", replicas=0, servedNames=["chat", f"{blue}/chat"]))
    cluster.wait_for(lambda: api(cluster, "red-key").models.list().data, what="the gateway to see it")
    assert say(api(cluster, "blue-key"), "chat") == say(api(cluster, "admin-key"), f"{blue}/chat") == text


def test_the_control_port_is_in_no_service_and_refuses_strangers(cluster, tenants, sent):
    pod = engine(cluster, tenants)
    assert [port["targetPort"] for port in cluster.get("service", "chat", tenants[0])["spec"]["ports"]] == [
        "http"
    ]
    known = [pod["metadata"]["uid"], *(each.get("value", "") for each in pod["spec"]["containers"][0]["env"])]
    for token in known:
        request = urllib.request.Request(
            f"http://{pod['status']['podIP']}:8001/control", headers={"Authorization": f"Bearer {token}"}
        )
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(request, timeout=20)
    (policy,) = cluster.get("networkpolicies", namespace=tenants[0])["items"]
    (only,) = [rule["from"] for rule in policy["spec"]["ingress"] if rule["ports"][0]["port"] == 8001]
    assert [peer["podSelector"]["matchLabels"]["app.kubernetes.io/component"] for peer in only] == [
        "operator"
    ]
    assert len(cluster.get("networkpolicies", namespace=NAMESPACE)["items"]) == 3


def test_a_pod_template_that_asks_for_another_gpu_gets_no_pod(cluster, tenants):
    sidecar = {"name": "side", "image": "x", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}
    cluster.apply(manifest("greedy", tenants[1], podTemplate={"spec": {"containers": [sidecar]}}))
    refusal = wait_for_reason(cluster, tenants[1], "greedy", "Ready", "InvalidPodTemplate")
    assert "containers[side].env[NVIDIA_VISIBLE_DEVICES] may not be set" in refusal["message"]
    assert not cluster.get("pods", namespace=tenants[1], selector="hotseat.dev/model=greedy")["items"]


def test_our_pods_are_restricted_and_run_under_any_uid(cluster, tenants, sent):
    for component in ("operator", "gateway"):
        (pod,) = product.pods_of(cluster, component)
        assert faults.main_process(cluster, pod).uids().real == UID
        spec = pod["spec"] | {"serviceAccountName": "default", "serviceAccount": "default"}
        copy = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}, "spec": spec}
        cluster.kubectl("create", "--dry-run=server", "-n", tenants[0], "-f", "-", input=json.dumps(copy))
    assert faults.main_process(cluster, engine(cluster, tenants)).uids().real == UID + 1


def test_nothing_of_ours_reads_a_users_secret_or_acts_in_an_unwatched_namespace(cluster, tenants, namespace):
    def may(component, verb, what, where):
        account = f"--as=system:serviceaccount:{NAMESPACE}:hotseat-{component}"
        return cluster.kubectl("auth", "can-i", verb, what, "-n", where, account, check=False).startswith(
            "yes"
        )

    for component in ("operator", "agent", "gateway"):
        asked = [(verb, "secrets", where) for verb in ("get", "list") for where in (tenants[0], NAMESPACE)]
        asked += [("create", "pods", namespace), ("list", "pods", namespace), ("list", "hsmd", namespace)]
        assert not any(may(component, *each) for each in asked)
    assert may("operator", "create", "pods", tenants[0])


def test_logs_are_json_and_a_request_keeps_its_id_from_the_gateway_to_the_engine(cluster, tenants, sent):
    say(api(cluster, "blue-key").with_options(default_headers={"X-Request-Id": "needle"}), "chat")

    def lines(pod):
        logs = cluster.kubectl("logs", name_of(pod), "-n", pod["metadata"]["namespace"])
        return [json.loads(line) for line in logs.splitlines() if not line.startswith("stand-in")]

    for pod in (*product.pods_of(cluster, "gateway"), engine(cluster, tenants)):
        cluster.wait_for(lambda pod=pod: "needle" in [line.get("requestId") for line in lines(pod)], 20)
    assert all(lines(pod) for part in ("operator", "agent") for pod in product.pods_of(cluster, part))


def test_the_gateways_span_and_the_engines_join_the_callers_trace_past_the_proxy(cluster, tenants, sent):
    trace, parent = "4b" * 16, "0f" * 8
    traced = api(cluster, "admin-key").with_options(
        default_headers={"traceparent": f"00-{trace}-{parent}-01"}
    )
    with collecting(faults.API_ADDRESS, COLLECTOR_PORT) as (_, spans):

        def both():
            found = {span.service: span for span in spans if span.trace == trace and span.attributes}
            return found if len(found) == 2 else None

        say(traced, "chat")
        found = cluster.wait_for(both, 20)
    gateway, front = found["hotseat-gateway"], found["hotseat-engine"]
    assert (gateway.parent, gateway.attributes["hotseat.key"], front.parent) == (parent, "admin", gateway.id)


def test_the_status_page_and_the_metrics_show_the_cluster(cluster, tenants, sent):
    say(api(cluster, "admin-key"), "chat")
    request = urllib.request.Request(
        f"{cluster.service_url(NAMESPACE, 'hotseat-gateway')}/status",
        headers={"Authorization": "Bearer admin-key"},
    )
    assert len(json.load(urllib.request.urlopen(request, timeout=20))["gpus"]) == 2
    expected = {
        "operator": (8080, f'hotseat_model_desired_replicas{{model="{tenants[0]}/chat"}} 1.0'),
        "gateway": (8081, "hotseat_gateway_requests_total"),
        "agent": (8080, "process_cpu_seconds_total"),
    }
    for component, (port, line) in expected.items():
        assert line in product.fetch(cluster, product.pods_of(cluster, component)[0], port, "/metrics")


def test_a_tenants_batch_response_and_usage_are_its_own_and_outlive_the_gateways(cluster, tenants, sent):
    jobs = api(cluster, "jobs-key")
    lines = [{"model": "chat", "prompt": "a", "max_tokens": 2, "ignore_eos": True}] * 3
    batch = batching.ended(jobs, batching.submit(jobs, lines))
    assert len(batching.results(jobs, batch)[0]) == 3
    with pytest.raises(openai.NotFoundError):
        api(cluster, "red-key").files.retrieve(batch.output_file_id)
    response = jobs.responses.create(model="chat", input="Hello", max_output_tokens=16)

    cluster.kubectl("delete", "pod", *map(name_of, product.pods_of(cluster, "gateway")), "-n", NAMESPACE)
    cluster.kubectl("rollout", "status", "deployment/hotseat-gateway", "-n", NAMESPACE, "--timeout=120s")
    assert api(cluster, "jobs-key").responses.retrieve(response.id).output_text == response.output_text

    def usage(key):
        return json.loads(product.hotseat(cluster, "usage", "-o", "json", "--api-key", key).stdout)

    (row,) = usage("jobs-key")
    assert (row["key"], row["model"], row["requests"]) == ("jobs", f"{tenants[0]}/chat", 4)
    assert row["outputTokens"] == 3 * 2 + response.usage.output_tokens
    assert (row in usage("admin-key"), usage("red-key")) == (True, [])
    assert "needs one of its keys" in product.hotseat(cluster, "usage").stderr
