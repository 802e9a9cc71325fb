"""The README's install: two real models that do not fit together take turns on one GPU."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir

import pytest
import yaml

from e2e import faults, product
from e2e.models import HUB_OWNER
from e2e.product import NAMESPACE, ROOT, say
from e2e.standins import gpus
from tests.standins.hub import mirror

MiB = 2**20
NAMES = ["smol-135m", "smol-360m"]
QUESTION = "What is the capital of France?"
# Beside the driver's share, the operator's margin and two engines' contexts, this leaves 928Mi.
SMALL_GPU = gpus.describe(count=1, memory_mib=4576) | {"contextMiB": 1536}

pytestmark = pytest.mark.timeout(900)


def readme_commands():
    """Those that install Hotseat and wait for the models. The harness has built the images."""
    block = re.search(
        r"## Install on a cluster.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )
    commands = [shlex.split(line, comments=True) for line in block[1].replace("\\\n", " ").splitlines()]
    return [words for words in commands if words[0] in ("helm", "kubectl") and "port-forward" not in words]


def follow_the_readme(cluster, gpu_node, stack):
    """It adds no value but the images and a mirror of the hub."""
    gpu_node.write(SMALL_GPU)
    folders = {f"{HUB_OWNER}/{folder.name}": folder for folder in cluster.models.folder.glob("SmolLM2-*")}
    endpoint, _ = stack.enter_context(mirror(folders, (faults.API_ADDRESS, 0)))
    images = f"images.operator={cluster.images.operator},images.engine={cluster.images.standin_engine}"
    for program, *arguments in readme_commands():
        added = ["--set", f"{images},hub.endpoint={endpoint}"] if arguments[0] == "install" else []
        with chdir(ROOT):
            getattr(cluster, program)(*arguments, *added)
    return "default"


def install_on_a_cpu(cluster, stack):
    """For a cluster that has no stand-in GPUs."""
    product.install(cluster, product.cpu_pool(cluster, "900Mi"))
    namespace = stack.enter_context(cluster.namespace())
    manifests = list(yaml.safe_load_all((ROOT / "examples" / "two-models.yaml").read_text()))
    for spec in (manifest["spec"] for manifest in manifests):
        spec["model"] = cluster.model_ref(namespace, spec["model"].rpartition("/")[2])
    cluster.apply(manifests, namespace)
    cluster.kubectl("wait", "--for=condition=Ready", "hsmd", "--all", "-n", namespace, "--timeout=600s")
    return namespace


@pytest.fixture(scope="module")
def leases(cluster):
    with product.every_lease(cluster) as versions:
        yield versions


@pytest.fixture(scope="module")
def models(cluster, leases, request):
    """The namespace in which both are ready."""
    gpu_node = None if cluster.is_outside else request.getfixturevalue("gpu_node")
    with ExitStack() as stack:
        stack.callback(product.remove, cluster)
        namespace = (
            follow_the_readme(cluster, gpu_node, stack) if gpu_node else install_on_a_cpu(cluster, stack)
        )
        # kube-proxy takes a moment to follow a Pod that has just become ready.
        for name in NAMES:
            cluster.wait_for(
                lambda name=name: product.answers(cluster, namespace, name), what=f"Service {name}"
            )
        yield namespace


def capacity(cluster):
    return (900 if cluster.is_outside else 4000) * MiB


def lease(cluster):
    (only,) = product.ledger_leases(cluster)
    return only


def test_each_service_and_the_gateway_answer_and_the_lease_shows_the_turns(cluster, models):
    gateway = product.client(cluster)
    pods = {name: product.only_engine(cluster, models, name)["metadata"] for name in NAMES}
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
        after = product.only_engine(cluster, models, name)["metadata"]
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
        assert rows[0] == ["NAME", "MODEL", "READY", "STATE", "GPU", "REASON", "ROLLOUT", "AGE"]
        return [row[2:4] for row in rows[1:]]

    cluster.wait_for(lambda: states() == [["True", "Awake"], ["True", "Asleep"]], what="the columns")
    cluster.wait_for(lambda: f"{models}/{NAMES[0]}" in cluster.kubectl("get", "sgpu"), what="the holder")
    shown = product.hotseat(cluster, "status", "-o", "json")
    assert shown.returncode == 0, shown.stderr
    status = json.loads(shown.stdout)
    (gpu,) = status["gpus"]
    assert (gpu["name"], gpu["capacityBytes"]) == (lease(cluster)["metadata"]["name"], capacity(cluster))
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
    assert capacity(cluster) - 90 * MiB < max(map(product.booked, leases)) <= capacity(cluster)
    assert len({version["spec"].get("holderIdentity") for version in leases} - {None}) == 2
    assert product.restarts(cluster, NAMESPACE, models) == 0


def test_an_engine_requests_the_disk_that_its_download_takes(cluster, models):
    if cluster.is_outside:
        pytest.skip("its models may come from a volume")
    pod = product.only_engine(cluster, models, NAMES[1])
    requested = pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"]
    weights = cluster.models.folder / "SmolLM2-360M-Instruct" / "model.safetensors"
    assert int(requested.removesuffix("Mi")) * MiB > weights.stat().st_size
