"""Hotseat in the cluster under test: installing it, and reading what it shows."""

import json
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import openai

from e2e.cluster import Cluster, CommandFailed, Manifest
from tests.processes import run

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts" / "hotseat"
NAMESPACE = "hotseat"
LEDGER = "hotseat.dev/ledger"


def install(cluster: Cluster, values: dict, chart: Path = CHART, *, agents: bool = True) -> None:
    """With one operator and one gateway, unless the values say otherwise: each takes seconds to start.

    It costs nothing if these values are installed already, so a test can begin by asking for those it needs.
    With `agents=False`, it does not wait for the agents' DaemonSet.
    """
    if cluster.release == (values, chart):
        return
    cluster.release = None
    images = {"operator": cluster.images.operator, "engine": cluster.images.engine}
    defaults = {"images": images, "operator": {"replicas": 1}, "gateway": {"replicas": 1}}
    file = cluster.scratch / "values.json"
    file.write_text(
        json.dumps(values | {name: part | values.get(name, {}) for name, part in defaults.items()})
    )
    cluster.helm("upgrade", "--install", "hotseat", chart, "-n", NAMESPACE, "--create-namespace", "-f", file)
    workloads = ["deployment/hotseat-operator", "deployment/hotseat-gateway"]
    for workload in workloads + agents * ["daemonset/hotseat-agent"]:
        cluster.kubectl("rollout", "status", workload, "-n", NAMESPACE, "--timeout=180s")
    cluster.release = (values, chart)


def remove(cluster: Cluster) -> None:
    """Whatever there is of Hotseat and its models."""
    cluster.release = None
    cluster.kubectl("delete", "modeldeployments", "--all", "--all-namespaces", check=False)
    cluster.helm("uninstall", "hotseat", "-n", NAMESPACE, "--no-hooks", check=False)
    cluster.kubectl("delete", "pod", "hotseat-test", "-n", NAMESPACE, check=False)
    cluster.wait_for(lambda: not cluster.get("pods", namespace=NAMESPACE)["items"], 120, "our Pods to go")
    cluster.kubectl("delete", "sharedgpus", "--all", check=False)


@contextmanager
def installed(cluster: Cluster, values: dict, chart: Path = CHART) -> Iterator[None]:
    try:
        install(cluster, values, chart)
        yield
    finally:
        remove(cluster)


def remove_models(cluster: Cluster, namespace: str, *, but: str = "") -> None:
    """Waits until their Pods have gone too."""
    models = {name_of(model) for model in cluster.get("hsmd", namespace=namespace)["items"]} - {but}
    if models:
        cluster.kubectl("delete", "hsmd", *models, "-n", namespace)
    others = f"hotseat.dev/model,hotseat.dev/model!={but}"
    cluster.wait_for(
        lambda: not cluster.get("pods", None, namespace, others)["items"], 120, "their Pods to go"
    )


def helm_test(cluster: Cluster) -> tuple[bool, str]:
    """Whether it passes, and what it prints."""
    try:
        return True, cluster.helm("test", "hotseat", "-n", NAMESPACE, "--logs")
    except CommandFailed as failure:
        return False, str(failure)
    finally:
        cluster.kubectl("delete", "pod", "hotseat-test", "-n", NAMESPACE, "--ignore-not-found")


def hotseat(cluster: Cluster, *arguments: str) -> subprocess.CompletedProcess[str]:
    return run("hotseat", *arguments, "--kubeconfig", cluster.kubeconfig, "--context", cluster.context)


def doctor(cluster: Cluster) -> dict[str, str]:
    """Each check's results and messages, as `ok: ...`. Its exit status must agree with them."""
    shown = hotseat(cluster, "doctor", "--image", cluster.images.operator, "-o", "json")
    assert shown.stdout, shown.stderr
    checks = json.loads(shown.stdout)["checks"]
    assert shown.returncode == any(check["result"] == "failed" for check in checks)
    lines: dict[str, str] = {}
    for check in checks:
        lines[check["name"]] = f"{lines.get(check['name'], '')}{check['result']}: {check['message']}\n"
    return lines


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


def only_engine(cluster: Cluster, namespace: str, name: str, other_than: Manifest | None = None) -> Manifest:
    """The model's Pod, once it has just one, which is ready and so has its node and its address."""

    def settled() -> Manifest | None:
        pods = engines(cluster, namespace, name)
        if len(pods) != 1 or "deletionTimestamp" in pods[0]["metadata"]:
            return None
        is_new = other_than is None or name_of(pods[0]) != name_of(other_than)
        return pods[0] if is_new and condition(pods[0], "Ready")["status"] == "True" else None

    return cluster.wait_for(settled, 180, f"one ready Pod of {name}")


def serves_on(
    cluster: Cluster, namespace: str, name: str, other_than: Manifest | None = None
) -> tuple[Manifest, Manifest]:
    """The model's only Pod and its stand-in GPU, once it has answered from there."""
    # In a rollout, the first Pod after `other_than` may be one of the last working revision.
    only_engine(cluster, namespace, name, other_than)
    wait_for_reason(cluster, namespace, name, "Progressing", "Complete")
    pod = only_engine(cluster, namespace, name, other_than)
    say(client(cluster), name)
    gpu = cluster.get("sharedgpu", pod["metadata"]["annotations"]["hotseat.dev/gpu"])
    assert f"stand-in GPU {gpu['status']['uuid']}" in cluster.kubectl("logs", name_of(pod), "-n", namespace)
    return pod, gpu


def wait_until_reserved(cluster: Cluster, count: int) -> None:
    cluster.wait_for(lambda: len(reserved(cluster)) == count, 180, f"{count} reservations")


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
