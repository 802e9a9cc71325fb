"""Many models over 128 GPUs, on the real API server, scheduler and controllers, with light stand-in engines.

Each model gets its sizing Pod, engine Pod, Service and first load. The nodes are hollow. kube-proxy is
frozen, since it would run on other machines. Use a cluster that you then remove:

    e2e/dev.sh exec .venv/bin/python -m benchmarks.scale [MODELS...]
"""

import asyncio
import contextlib
import itertools
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from e2e import faults, product
from e2e.cluster import Cluster
from e2e.standins import hollow_nodes
from e2e.standins.hollow_nodes import HollowNodes, apply, events
from e2e.standins.light_engines import control_ports
from hotseat_operator.kube.runtime.client import MODELS
from hotseat_shared.http.sockets import allow_many_connections
from tests.operator.resources import manifest

GPUS = 128
SWAPS_A_SECOND, SWAP_SECONDS, SETTLE_SECONDS, IDLE_SECONDS = 20, 30, 15, 15


async def deploy(api: aiohttp.ClientSession, home: str, count: int, **spec: object) -> float:
    """The seconds from the first write until all are Ready."""

    async def all_ready() -> None:
        ready = set()
        async with contextlib.aclosing(events(api, MODELS.path(home))) as changes:
            async for event in changes:
                conditions = event["object"].get("status", {}).get("conditions", [])
                if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
                    ready.add(product.name_of(event["object"]))
                if len(ready) == count:
                    return

    async def write() -> None:
        for index in range(count):
            await apply(api, MODELS, manifest(f"m{index}", home, **{"model": f"/models/{index}"} | spec))

    began = time.monotonic()
    await asyncio.wait_for(asyncio.gather(all_ready(), write()), 1800)
    return time.monotonic() - began


async def swap(nodes: HollowNodes) -> list[float]:
    """At a fixed rate, whether or not earlier ones have ended, and on each shared GPU in turn."""
    by_gpu, choose = defaultdict(list), random.Random(0).choice
    for engine in nodes.engines.values():
        by_gpu[engine.gpu].append(engine)
    shared, began, requests = (
        itertools.cycle(each for each in by_gpu.values() if len(each) > 1),
        time.monotonic(),
        [],
    )
    for index, engines in zip(range(SWAPS_A_SECOND * SWAP_SECONDS), shared, strict=False):
        await asyncio.sleep(began + index / SWAPS_A_SECOND - time.monotonic())
        requests.append(asyncio.create_task(choose([each for each in engines if not each.awake]).request()))
    return await asyncio.gather(*requests)


async def writes(api: aiohttp.ClientSession) -> Counter[str]:
    counted = Counter()
    async with api.get("/metrics") as answer:
        pattern = (
            r'^apiserver_request_total{.*,resource="(\w+)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*} (\S+)$'
        )
        for resource, count in re.findall(pattern, await answer.text(), re.MULTILINE):
            counted[resource] += int(float(count))
    return counted


async def measure(cluster: Cluster, api: aiohttp.ClientSession, nodes: HollowNodes, count: int) -> None:
    operator = faults.main_process(cluster, await asyncio.to_thread(product.leader, cluster))
    home, cpu = f"scale-{count}", sum(operator.cpu_times()[:2])
    await asyncio.to_thread(cluster.kubectl, "create", "namespace", home)
    await asyncio.sleep(2)
    took = await deploy(api, home, count)
    cpu = sum(operator.cpu_times()[:2]) - cpu
    print(f"{count} models: Ready in {took:.0f} s, with {cpu:.1f} s of the operator's CPU")
    if count > GPUS:
        await asyncio.sleep(SETTLE_SECONDS)
        ledgers, before = await asyncio.to_thread(product.ledger_leases, cluster), await writes(api)
        await asyncio.sleep(IDLE_SECONDS)
        same = ledgers == await asyncio.to_thread(product.ledger_leases, cluster)
        written = dict(await writes(api) - before)
        print(f"  writes in {IDLE_SECONDS} idle seconds: {written}; ledgers unchanged: {same}")
        cuts = statistics.quantiles([1000 * each for each in await swap(nodes)], n=100)
        print(f"  {SWAPS_A_SECOND} swaps a second: overhead p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms")
    print(f"  the operator's peak memory: {peak(operator) / 1e6:.0f} MB", flush=True)


def peak(process: psutil.Process) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@contextlib.asynccontextmanager
async def pooled(cluster: Cluster, gpus: int) -> AsyncIterator[tuple[aiohttp.ClientSession, HollowNodes]]:
    """Runs hollow nodes with this many GPUs, all of which are reserved on entry."""
    async with hollow_nodes.api_session(cluster.state / "pki", f"https://{faults.API_ADDRESS}:6443") as api:
        nodes = HollowNodes(api, gpus // hollow_nodes.GPUS_EACH, product.NAMESPACE)
        server = web.AppRunner(control_ports(nodes.engines), access_log=None, shutdown_timeout=0.1)
        await server.setup()
        await web.TCPSite(server, "0.0.0.0", 8001, backlog=2048).start()
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(nodes.run())
            await asyncio.to_thread(cluster.wait_for, lambda: len(product.reserved(cluster)) == gpus, 300)
            yield api, nodes
            running.cancel()
        await server.cleanup()


async def run(cluster: Cluster, counts: list[int]) -> None:
    async with pooled(cluster, GPUS) as (api, nodes):
        for count in counts:
            await measure(cluster, api, nodes, count)
            if count != counts[-1]:
                await asyncio.to_thread(cluster.kubectl, "delete", "namespace", f"scale-{count}")


@contextlib.contextmanager
def hollow_cluster() -> Iterator[Cluster]:
    """The cluster with Hotseat installed for hollow nodes, and with kube-proxy frozen."""
    allow_many_connections()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as thawing:
        cluster = Cluster.from_environment(Path(scratch))
        subprocess.run(
            ["ip", "route", "replace", "local", str(hollow_nodes.ADDRESSES), "dev", "lo"], check=True
        )
        here = product.on("n1")
        # A hollow node runs no probe, so the way to a GPU is given.
        pool = {"pool": {"nodeSelector": hollow_nodes.SELECTOR}, "gpu": {"injection": "runtimeClass"}}
        product.install(cluster, pool | {"operator": here, "gateway": here}, agents=False)
        for node in ("n1", "n2"):
            thawing.enter_context(faults.frozen(faults.daemon(cluster, node, "kube-proxy")))
        yield cluster


def main() -> None:
    with hollow_cluster() as cluster:
        asyncio.run(run(cluster, [int(each) for each in sys.argv[1:]] or [100, 1000]))


if __name__ == "__main__":
    main()
