"""A model from S3, in a namespace with a quota and a LimitRange; the users' roles; and the control key."""

import json
import time

import pytest

from e2e import faults, product
from e2e.product import NAMESPACE, name_of, only_engine, say, wait_for_reason
from tests.asking import under_load
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.seaweed import S3, s3_server
from tests.standins.stores import relay

pytestmark = pytest.mark.timeout(600)

SECRET, KEYRING = "hotseat-control-key", "hotseat-control-keyring"
HARD = {"requests.cpu": "1", "requests.memory": "6Gi", "limits.cpu": "8", "limits.memory": "12Gi"}
# Both defaults are too small for an engine, and the least CPU is above the chart's.
RANGE = {"default": {"cpu": "200m", "memory": "128Mi"}, "min": {"cpu": "60m"}, "max": {"memory": "4Gi"}}
# A sidecar brings the server to the Pod's loopback, so that every store in a test has a loopback endpoint.
FORWARD = """
import asyncio, os, signal, sys
async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def connect(reader, writer):
    there, back = await asyncio.open_connection(*sys.argv[1].split(":"))
    await asyncio.gather(copy(reader, back), copy(there, writer))
async def main():
    await (await asyncio.start_server(connect, "127.0.0.1", 9000)).serve_forever()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
asyncio.run(main())
"""


def core(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


@pytest.fixture(scope="module")
def values(cluster):
    if cluster.is_outside:
        pytest.skip("only the harness's own cluster can reach a server of the tests")
    # The cache has room for two of the models below.
    cache = {"enabled": True, "size": "2Mi", "storageClassName": "", "accessMode": "ReadWriteOnce"}
    return product.tiny_pool(cluster, "64Mi", node="n2") | {"modelCache": cache}


@pytest.fixture(scope="module")
def from_s3(cluster, values, tmp_path_factory):
    """Uploads a model, and returns its manifest."""
    with s3_server(tmp_path_factory.mktemp("s3")) as s3, relay(s3.url, address=faults.API_ADDRESS) as url:
        command = ["python3", "-S", "-c", FORWARD, url.removeprefix("http://")]
        sidecar = {
            "name": "s3",
            "image": cluster.images.operator,
            "restartPolicy": "Always",
            "command": command,
        }

        def upload(name, namespace, **spec):
            model = s3.upload(write_tiny_model(tmp_path_factory.mktemp(name), inner=1024), name)
            spec["podTemplate"] = {"spec": {"initContainers": [sidecar]}}
            return manifest(name, namespace, model=model, sourceSecretRef={"name": "storage"}, **spec)

        yield upload


@pytest.fixture(scope="module")
def home(cluster, values, from_s3):
    """The namespace, in which `m` serves."""
    with product.installed(cluster, values), cluster.namespace() as home:
        faults.on_node("n2", "install", "-d", "-m", "777", f"/var/lib/cache-of-{home}")
        volume, _ = cluster.models.manifests(cluster.get("namespace", home))
        volume["spec"] |= {
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": home, "name": "hotseat-model-cache"},
            "hostPath": {"path": f"/var/lib/cache-of-{home}"},
        }
        parts = [
            core("ResourceQuota", "team", spec={"hard": HARD}),
            core("LimitRange", "team", spec={"limits": [{"type": "Container", **RANGE}]}),
            core("Secret", "storage", stringData=S3("http://127.0.0.1:9000").variables),
        ]
        cluster.apply([volume, *parts], home)
        cluster.wait_for(lambda: cluster.get("quota", "team", home)["status"]["used"], what="the quota")
        cluster.apply(from_s3("m", home))
        wait_for_reason(cluster, home, "m", "Ready", "Ready")
        yield home


def key_in(cluster, name=SECRET):
    return cluster.get("secret", name, NAMESPACE)["data"]["key"]


def test_a_model_from_s3_serves_under_a_quota_and_a_limit_range(cluster, home):
    say(product.client(cluster), "m")
    resources = only_engine(cluster, home, "m")["spec"]["containers"][0]["resources"]
    assert (resources["requests"]["cpu"], resources["limits"]["cpu"]) == ("60m", "2")
    assert product.restarts(cluster, home) == 0
    assert product.leader(cluster)["spec"]["priority"] > 0


def test_a_refusal_names_the_quota(cluster, home, namespace):
    cluster.kubectl("create", "quota", "frugal", "--hard=limits.memory=100Mi", "-n", namespace)
    cluster.wait_for(lambda: cluster.get("quota", "frugal", namespace)["status"]["used"], what="the quota")
    cluster.apply(manifest("refused", namespace, model="/models/any"))
    message = wait_for_reason(cluster, namespace, "refused", "Ready", "PodRefused")["message"]
    assert f"ResourceQuota frugal in {namespace}" in message and "limits.memory=100Mi" in message


def test_kubernetes_own_roles_cover_models(cluster, home):
    def may(user, verb, *what):
        return (
            cluster.kubectl("auth", "can-i", verb, *what, "-n", home, f"--as={user}", check=False)[:3]
            == "yes"
        )

    for role in ("view", "edit"):
        cluster.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}", "-n", home)
    assert may("view", "list", "hsmd") and not may("view", "patch", "hsmd")
    assert may("edit", "create", "hsmd") and may("edit", "patch", "hsmd", "--subresource=scale")
    assert not may("edit", "patch", "hsmd", "--subresource=status") and not may("edit", "patch", "sharedgpus")


def test_the_control_key_is_restored_and_rotated_under_load(cluster, home):
    old, key = only_engine(cluster, home, "m"), key_in(cluster)
    with under_load(product.client(cluster), "m", tokens=20, pause=0.5):
        cluster.kubectl("delete", "secret", SECRET, KEYRING, "-n", NAMESPACE)
        assert cluster.wait_for(lambda: key_in(cluster), 30, "the Secret") == key
        patch = json.dumps({"stringData": {"key": "a new key of more than enough bytes"}})
        cluster.kubectl("patch", "secret", SECRET, "-n", NAMESPACE, "-p", patch)
        only_engine(cluster, home, "m", other_than=old)
    assert product.restarts(cluster, home, NAMESPACE) == 0


@pytest.mark.long
@pytest.mark.parametrize("lost", [[SECRET], [SECRET, KEYRING]])
def test_a_new_operator_that_finds_no_secret_goes_on_serving(cluster, home, lost):
    old, operator = only_engine(cluster, home, "m"), ("deployment/hotseat-operator", "-n", NAMESPACE)
    cluster.kubectl("scale", *operator, "--replicas=0")
    cluster.wait_for(lambda: not product.pods_of(cluster, "operator"), what="no operator")
    cluster.kubectl("delete", "secret", *lost, "-n", NAMESPACE)
    began = time.monotonic()
    with under_load(product.client(cluster), "m", tokens=20, pause=0.5):
        cluster.kubectl("scale", *operator, "--replicas=1")
        cluster.wait_for(lambda: key_in(cluster), what="the Secret")
        now = only_engine(cluster, home, "m", other_than=old if KEYRING in lost else None)
        wait_for_reason(cluster, home, "m", "Progressing", "Complete")
    print(f"recovered in {time.monotonic() - began:.0f} s")
    assert (name_of(now) == name_of(old)) == (KEYRING not in lost)
    assert product.restarts(cluster, NAMESPACE) == 0


@pytest.mark.long
def test_the_cache_drops_a_model_that_has_gone_and_keeps_an_older_one_in_use(cluster, home, from_s3):
    for name in ("gone", "later"):
        product.remove_models(cluster, home, but="m")
        cluster.apply(from_s3(name, home))
        wait_for_reason(cluster, home, name, "Ready", "Ready")
    kept = [name for name in faults.on_node("n2", "ls", f"/var/lib/cache-of-{home}").split() if ".." in name]
    assert [name.partition("..")[0].rpartition("-")[2] for name in kept] == ["later", "m"]
    product.remove_models(cluster, home, but="m")


@pytest.mark.long
def test_a_users_own_key_takes_over_under_load(cluster, home, values):
    old = only_engine(cluster, home, "m")
    cluster.apply(core("Secret", "my-key", stringData={"key": "a key from the team's own vault"}), NAMESPACE)
    with under_load(product.client(cluster), "m", tokens=20, pause=0.5):
        product.install(cluster, values | {"operator": {"controlKeySecret": "my-key"}})
        only_engine(cluster, home, "m", other_than=old)
    assert cluster.get("secret", KEYRING, NAMESPACE)["data"]["current"] == key_in(cluster, "my-key")
    cluster.kubectl("delete", "secret", "my-key", "-n", NAMESPACE)
