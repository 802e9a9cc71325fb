"""Hotseat in the cluster under test: installing it, and reading what it shows."""

import json
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import openai

from e2e.cluster import Cluster, Manifest

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts" / "hotseat"
NAMESPACE = "hotseat"
LEDGER = "hotseat.dev/ledger"


def install(cluster: Cluster, values: dict, chart: Path = CHART) -> None:
    """With one operator and one gateway, unless the values say otherwise: each takes seconds to start."""
    images = {"operator": cluster.images.operator, "engine": cluster.images.engine}
    defaults = {"images": images, "operator": {"replicas": 1}, "gateway": {"replicas": 1}}
    file = cluster.scratch / "values.json"
    file.write_text(
        json.dumps(values | {name: part | values.get(name, {}) for name, part in defaults.items()})
    )
    cluster.helm("upgrade", "--install", "hotseat", chart, "-n", NAMESPACE, "--create-namespace", "-f", file)
    for workload in ("deployment/hotseat-operator", "deployment/hotseat-gateway", "daemonset/hotseat-agent"):
        cluster.kubectl("rollout", "status", workload, "-n", NAMESPACE, "--timeout=180s")


@contextmanager
def installed(cluster: Cluster, values: dict, chart: Path = CHART) -> Iterator[None]:
    try:
        install(cluster, values, chart)
        yield
    finally:
        cluster.kubectl("delete", "modeldeployments", "--all", "--all-namespaces", check=False)
        cluster.helm("uninstall", "hotseat", "-n", NAMESPACE, "--no-hooks", check=False)
        cluster.kubectl("delete", "pod", "hotseat-test", "-n", NAMESPACE, check=False)
        cluster.wait_for(lambda: not cluster.get("pods", namespace=NAMESPACE)["items"], 120, "our Pods to go")
        cluster.kubectl("delete", "sharedgpus", "--all", check=False)


def on(node: str) -> dict:
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def cpu_pool(cluster: Cluster, *sizes: str, everywhere: bool = False, node: str | None = None) -> dict:
    """Chart values for CPU devices, by default on the first node."""
    first = next(node for node in cluster.get("nodes")["items"] if not node["spec"].get("taints"))
    where = {} if everywhere else on(node or first["metadata"]["labels"]["kubernetes.io/hostname"])
    return {"pool": where | {"cpuDevices": list(sizes)}}


def tiny_pool(cluster: Cluster, *sizes: str, **where: object) -> dict:
    """The same, with engines of one thread."""
    return cpu_pool(cluster, *sizes, **where) | {"images": {"engine": cluster.images.standin_engine}}


def gpu_pool(cluster: Cluster, **pool: object) -> dict:
    """Chart values for the stand-in GPUs."""
    selector = {"nvidia.com/gpu.present": True}
    return {"images": {"engine": cluster.images.standin_engine}, "pool": {"nodeSelector": selector} | pool}


def pods_of(cluster: Cluster, component: str) -> list[Manifest]:
    return cluster.get("pods", namespace=NAMESPACE, selector=f"app.kubernetes.io/component={component}")[
        "items"
    ]


def leader(cluster: Cluster) -> Manifest:
    holder = cluster.get("lease", "hotseat-operator", NAMESPACE)["spec"]["holderIdentity"]
    return cluster.get("pod", holder, NAMESPACE)


def name_of(resource: Manifest) -> str:
    return resource["metadata"]["name"]


def fetch(cluster: Cluster, pod: Manifest, port: int, path: str) -> str:
    where = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name_of(pod)}:{port}/proxy{path}"
    return cluster.kubectl("get", "--raw", where)


def condition(resource: Manifest, type: str) -> dict:
    return {each["type"]: each for each in resource["status"]["conditions"]}[type]


def wait_for_reason(cluster: Cluster, namespace: str, name: str, type: str, reason: str) -> dict:
    """The condition, once it has this reason for the present spec."""

    def reached() -> dict | None:
        model = cluster.get("modeldeployment", name, namespace)
        found = condition(model, type)
        if found["reason"] != reason or found["observedGeneration"] != model["metadata"]["generation"]:
            raise LookupError(found)
        return found

    return cluster.wait_for(reached, 300, f"{type} of {name} to be {reason}")


def reserved(cluster: Cluster) -> dict[str, Manifest]:
    """The SharedGPUs that have a reservation, by UUID."""
    gpus = cluster.get("sharedgpus")["items"]
    return {gpu["status"]["uuid"]: gpu for gpu in gpus if gpu.get("status", {}).get("reservation")}


def engines(cluster: Cluster, namespace: str, name: str | None = None) -> list[Manifest]:
    selector = "hotseat.dev/role=engine" + (f",hotseat.dev/model={name}" if name else "")
    return cluster.get("pods", namespace=namespace, selector=selector)["items"]


def ledger_leases(cluster: Cluster) -> list[Manifest]:
    return cluster.get("leases", namespace=NAMESPACE, selector="hotseat.dev/role=ledger")["items"]


def ledger(lease: Manifest) -> dict:
    return json.loads(lease["metadata"]["annotations"][LEDGER])


def booked(lease: Manifest) -> int:
    return sum(entry["booking"] for entry in ledger(lease)["replicas"].values())


def restarts(cluster: Cluster, *namespaces: str) -> int:
    pods = [pod for namespace in namespaces for pod in cluster.get("pods", namespace=namespace)["items"]]
    return sum(each["restartCount"] for pod in pods for each in pod["status"].get("containerStatuses", []))


def client(cluster: Cluster, namespace: str = NAMESPACE, service: str = "hotseat-gateway") -> openai.OpenAI:
    """It never retries, so that a lost request fails the test."""
    url = cluster.service_url(namespace, service)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def say(api: openai.OpenAI, model: str, question: str = "Hello", max_tokens: int = 8) -> str:
    messages = [{"role": "user", "content": question}]
    answer = api.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=max_tokens)
    assert answer.usage.completion_tokens > 0
    return answer.choices[0].message.content


@contextmanager
def watched(
    cluster: Cluster, path: str, wanted: Callable[[Manifest], object] = bool
) -> Iterator[list[Manifest]]:
    """Collects each version of each object at a path, inside the `with`. A deleted one ends with `gone`."""
    versions = []

    def collect() -> None:
        for event in (json.loads(line) for line in watch.stdout if line.endswith(b"\n")):
            if wanted(event["object"]):
                versions.append(event["object"] | {"gone": event["type"] == "DELETED"})

    with subprocess.Popen(cluster.kubectl_command("get", "--raw", path), stdout=subprocess.PIPE) as watch:
        reader = threading.Thread(target=collect)
        reader.start()
        try:
            yield versions
        finally:
            watch.kill()
            reader.join()


def every_lease(cluster: Cluster) -> AbstractContextManager[list[Manifest]]:
    """Each version of each ledger's Lease."""
    path = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases?watch=1"
    return watched(cluster, path, lambda lease: LEDGER in lease["metadata"].get("annotations", {}))


def answers(cluster: Cluster, namespace: str, service: str) -> bool:
    try:
        return bool(client(cluster, namespace, service).models.list(timeout=2).data)
    except openai.APIConnectionError:
        return False
