"""Streams through the gateway end whole, whatever becomes of their Pod, its front or its worker."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import faults, product
from e2e.product import wait_for_reason
from tests.asking import ask
from tests.models import write_tiny_model
from tests.operator.resources import manifest
from tests.sabotage import SABOTEUR, Sabotage

STREAMS = 6
TOKENS = 400
# Each finds its victim in the engine's container, whose first process is the front.
KILL_WORKER = "kill -KILL $(grep -lx hotseat-worker /proc/[0-9]*/comm | cut -d/ -f3)"
END_FRONT = "kill -TERM 1"

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def home(cluster, tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("slow"))
    # Slowed, so that its streams outlast a deleted Pod's last seconds.
    Sabotage(folder).plan({"sleep": 0.02})
    shutil.copy(SABOTEUR / "sitecustomize.py", folder)
    cluster.models.add("slow", folder)
    env = [
        {"name": "PYTHONPATH", "value": "/models/slow"},
        {"name": "SABOTAGE", "value": "/models/slow/sabotage.json"},
    ]
    slowed = {"spec": {"containers": [{"name": "engine", "env": env}]}}
    with product.installed(cluster, product.tiny_pool(cluster, "128Mi")), cluster.namespace() as namespace:
        cluster.give_models(namespace)
        cluster.apply(
            manifest("m", namespace, model="pvc://models/slow", drainTimeout="100ms", podTemplate=slowed)
        )
        wait_for_reason(cluster, namespace, "m", "Ready", "Ready")
        yield namespace


@pytest.fixture(scope="module")
def undisturbed(cluster, home):
    return answers(cluster, lambda: None)


def answers(cluster, harm):
    """Does the harm once every stream has begun. One more request is not streamed."""
    api, begun = product.client(cluster), threading.Semaphore(0)

    def one(seed):
        return ask(
            api, seed, tokens=TOKENS, stream=seed > 0, on_chunk=lambda count: count == 5 and begun.release()
        )

    with ThreadPoolExecutor(STREAMS + 1) as pool:
        running = pool.map(one, range(STREAMS + 1))
        assert all(begun.acquire(timeout=120) for _ in range(STREAMS))
        harm()
        return list(running)


def the_pod(cluster, home):
    return product.name_of(product.only_engine(cluster, home, "m"))


@pytest.mark.parametrize("how", [[], ["--force", "--grace-period=0"]], ids=["gracefully", "by force"])
def test_streams_end_whole_when_their_pod_is_deleted(cluster, home, undisturbed, how):
    pod = the_pod(cluster, home)
    assert (
        answers(cluster, lambda: cluster.kubectl("delete", "pod", pod, "-n", home, "--wait=false", *how))
        == undisturbed
    )
    successor = the_pod(cluster, home)
    metrics = cluster.kubectl(
        "get", "--raw", f"/api/v1/namespaces/{home}/pods/{successor}:8000/proxy/metrics"
    )
    assert f'vllm:request_success_total{{finished_reason="length",model_name="m"}} {STREAMS + 1}.0' in metrics


@pytest.mark.long
def test_a_replica_that_is_leaving_is_shown_with_its_requests_and_none_counts_as_waiting(
    cluster, home, undisturbed
):
    def change(**spec):
        cluster.kubectl("patch", "hsmd/m", "-n", home, "--type=merge", "-p", json.dumps({"spec": spec}))

    def draining():
        shown = " ".join(product.hotseat(cluster, "status").stdout.split())
        return "Awake, draining" in shown and shown

    def turn_off():
        with faults.frozen(faults.worker_process(cluster, pod)):
            change(replicas=0)
            shown = cluster.wait_for(draining, what="a draining replica")
        assert f" {STREAMS + 1} generate" in shown
        assert f"{home}/m (" not in shown

    change(drainTimeout="2m")
    try:
        wait_for_reason(cluster, home, "m", "Progressing", "Complete")
        pod = product.only_engine(cluster, home, "m")
        assert answers(cluster, turn_off) == undisturbed
    finally:
        change(replicas=1, drainTimeout="100ms")


def test_streams_end_whole_when_their_container_restarts(cluster, home, undisturbed):
    pod, restarts = the_pod(cluster, home), product.restarts(cluster, home)
    assert (
        answers(
            cluster,
            lambda: cluster.kubectl("exec", pod, "-n", home, "--", "sh", "-c", END_FRONT, check=False),
        )
        == undisturbed
    )
    assert (the_pod(cluster, home), product.restarts(cluster, home)) == (pod, restarts + 1)


def test_a_workers_crash_restarts_no_container_and_is_one_event(cluster, home, undisturbed):
    pod, restarts = the_pod(cluster, home), product.restarts(cluster, home)
    assert (
        answers(cluster, lambda: cluster.kubectl("exec", pod, "-n", home, "--", "sh", "-c", KILL_WORKER))
        == undisturbed
    )

    def crashes():
        events = cluster.get("events", namespace=home)["items"]
        return [event for event in events if event["reason"] == "WorkerKilled"]

    (event,) = cluster.wait_for(crashes, what="the Event")
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "m")
    assert all(part in event["message"] for part in (pod, "rank 0", f"{STREAMS + 1} sequences", "signal 9"))
    assert product.restarts(cluster, home) == restarts
