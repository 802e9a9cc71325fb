"""Many models with `minReplicas: 0`, on the real API server, scheduler and controllers.

It times their way to Ready, counts the cluster's writes while they are idle, and then replaces the gateway,
which all their Services must follow. The nodes are hollow, and kube-proxy is frozen, as in `scale.py`. By
default no two models are alike, so each needs a sizing Pod. Use a cluster that you then remove:

    e2e/dev.sh exec .venv/bin/python -m benchmarks.at_zero [MODELS] [--alike] [--idle SECONDS]
"""

import argparse
import asyncio
import contextlib
import time
from collections import Counter

import aiohttp

from benchmarks.scale import deploy, hollow_cluster, peak, pooled, writes
from e2e import faults, product
from e2e.cluster import Cluster
from e2e.standins.hollow_nodes import events
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.runtime.client import ENDPOINT_SLICES, LEASES, PODS

HOME, SETTLE_SECONDS = "at-zero", 15


@contextlib.asynccontextmanager
async def following(api: aiohttp.ClientSession, path: str, note):
    async def follow() -> None:
        async for event in events(api, path):
            note(event["type"], event["object"])

    task = asyncio.create_task(follow())
    yield
    task.cancel()


async def create(api: aiohttp.ClientSession, count: int, alike: bool) -> None:
    present, pods = set(), Counter()

    def note(change: str, pod: dict) -> None:
        (present.discard if change == "DELETED" else present.add)(product.name_of(pod))
        pods["all"] += change == "ADDED"
        pods["most"] = max(pods["most"], len(present))

    async with following(api, PODS.path(HOME), note):
        same = {"model": "/models/same"} if alike else {}
        took = await deploy(api, HOME, count, autoscaling={"minReplicas": 0}, **same)
        await asyncio.sleep(SETTLE_SECONDS)
    print(f"{count} models: Ready in {took:.0f} s")
    print(f"  sizing Pods: {pods['all']}, at most {pods['most']} at once; Pods left: {len(present)}")


async def idle(cluster: Cluster, api: aiohttp.ClientSession, seconds: float) -> None:
    pods = [product.leader(cluster), *product.pods_of(cluster, "gateway")]
    processes = [faults.main_process(cluster, pod) for pod in pods]
    leases = Counter()

    def note(change: str, lease: dict) -> None:
        where = lease["metadata"]["namespace"]
        own = labels.label(lease, labels.ROLE) or product.name_of(lease)
        leases[own if where == product.NAMESPACE else where] += change == "MODIFIED"

    before, cpu = await writes(api), [sum(each.cpu_times()[:2]) for each in processes]
    async with following(api, LEASES.path(None), note):
        await asyncio.sleep(seconds)
    print(f"  writes in {seconds:g} idle seconds: {dict(await writes(api) - before)}")
    print(f"  the Leases that were renewed: {dict(+leases)}")
    for name, process, used in zip(("operator", "gateway"), processes, cpu, strict=True):
        share = (sum(process.cpu_times()[:2]) - used) / seconds
        print(f"  the {name}: {share:.1%} of a core, and {peak(process) / 1e6:.0f} MB at most", flush=True)


async def replace_gateway(cluster: Cluster, api: aiohttp.ClientSession, count: int) -> None:
    (old,) = product.pods_of(cluster, "gateway")
    mark, moved, times = labels.GATEWAY_PREFIX + product.name_of(old), set(), []

    def note(change: str, body: dict) -> None:
        if labels.label(body, labels.SLICE_MANAGER) == "hotseat.dev" and change == "MODIFIED":
            times.append(time.monotonic())
            if mark not in body["metadata"]["labels"]:
                moved.add(product.name_of(body))

    async with following(api, ENDPOINT_SLICES.path(HOME), note):
        restart = ("rollout", "restart", "deployment/hotseat-gateway", "-n", product.NAMESPACE)
        await asyncio.to_thread(cluster.kubectl, *restart)
        await asyncio.to_thread(cluster.wait_for, lambda: len(moved) == count, 300, "the Services to follow")
    print(f"  a new gateway: all Services follow in {times[-1] - times[0]:.1f} s, with {len(times)} writes")


async def run(cluster: Cluster, given: argparse.Namespace) -> None:
    async with pooled(cluster, given.gpus) as (api, _):
        await asyncio.to_thread(cluster.kubectl, "create", "namespace", HOME)
        await asyncio.sleep(2)
        await create(api, given.models, given.alike)
        await idle(cluster, api, given.idle)
        await replace_gateway(cluster, api, given.models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=int, nargs="?", default=2000)
    parser.add_argument("--alike", action="store_true", help="all have the same weights, and share a sizing")
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument(
        "--idle", type=float, default=310, help="the default spans a reconcile of every model"
    )
    given = parser.parse_args()
    with hollow_cluster() as cluster:
        asyncio.run(run(cluster, given))


if __name__ == "__main__":
    main()
