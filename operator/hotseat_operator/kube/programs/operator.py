"""`hotseat operator`: it waits to be elected, and then runs the fleet, the watches and the reconcilers."""

import asyncio
import contextlib
import gc
import os
import signal
from functools import partial

from hotseat_operator.api.metrics import GpuMetrics, ModelMetrics
from hotseat_operator.api.overview import GpuOverview
from hotseat_operator.arbiter.arbiter import Deposed
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.gpu_pool import Sites
from hotseat_operator.health.metrics import HealthMetrics
from hotseat_operator.kube.gpu_access.detection import AGENT, Detector, reconcile_agent
from hotseat_operator.kube.gpu_access.node_faults import show_node_faults
from hotseat_operator.kube.gpu_access.provider import reconcile_gpu
from hotseat_operator.kube.gpu_access.reserver import Pool
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.pod_status import is_ready
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods.control_key import load_key
from hotseat_operator.kube.pods.pod_runtime import reconcile_model
from hotseat_operator.kube.pods.upgrades import Upgrades
from hotseat_operator.kube.programs.changes import Changes
from hotseat_operator.kube.runtime import metrics
from hotseat_operator.kube.runtime.client import DEPLOYMENTS, Client, Object
from hotseat_operator.kube.runtime.election import Election
from hotseat_operator.kube.runtime.exporter import exporting
from hotseat_operator.kube.runtime.liveness import answering_probes
from hotseat_operator.kube.runtime.watch import watching
from hotseat_shared.host import allow_many_connections

_METRICS_PORT = 8080
_FIRST_REPORTS_SECONDS = 5.0


async def run_operator(settings: Settings) -> None:
    allow_many_connections()
    # The mirrors hold millions of objects and no cycles, and a look through them all stops every swap.
    gc.freeze()
    gc.set_threshold(20_000, 10, 1000)
    # The election has connections of its own, so that its renewals wait behind nothing.
    async with Client.in_cluster() as client, Client.in_cluster() as voter:
        itself = await client.get(DEPLOYMENTS, settings.namespace, settings.deployment)
        if itself is None:
            raise SystemExit(
                f"the operator's Deployment {settings.deployment} is not in {settings.namespace}"
            )
        owner = DEPLOYMENTS.reference(settings.deployment, itself["metadata"]["uid"])
        election = Election(voter, settings.namespace, os.uname().nodename, owner)
        cluster = Cluster(client, settings, await load_key(client, settings.namespace))
        client.may_write = election.leads
        async with answering_probes(cluster.mirrors), _exporting(cluster, election):
            running = asyncio.create_task(_stand(election, cluster, owner))
            # Once it leads, `watching` takes this signal over.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
            await asyncio.wait([running])
            await election.resign()
    error = None if running.cancelled() else running.exception()
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if error:
        # Starting afresh is the one sure way to forget all that a deposed leader meant to do.
        raise SystemExit(str(error)) if isinstance(error, Deposed) else error


async def _stand(election: Election, cluster: Cluster, owner: Object) -> None:
    await election.win()
    async with asyncio.TaskGroup() as tasks:
        keeping = tasks.create_task(election.keep())
        await _lead(cluster, owner)
        keeping.cancel()


async def _lead(cluster: Cluster, owner: Object) -> None:
    owner = owner | {"controller": True}
    pool, detector = Pool(cluster, owner), Detector(cluster, owner)

    async def reconcile_node(name: str) -> float | None:
        pauses = [await pool.reconcile(name), await detector.reconcile(name)]
        await show_node_faults(cluster, name)
        return min(filter(None, pauses), default=None)

    async def reconcile() -> None:
        await _first_reports(cluster)
        sites = Sites(cluster)
        one_model = partial(reconcile_model, cluster, sites, Upgrades(cluster))
        cluster.agent_queue.add(AGENT)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(sites.keep_balanced())
            tasks.create_task(cluster.agent_queue.run(partial(reconcile_agent, cluster), workers=1))
            tasks.create_task(cluster.node_queue.run(reconcile_node, workers=2))
            tasks.create_task(cluster.gpu_queue.run(partial(reconcile_gpu, cluster), workers=4))
            tasks.create_task(cluster.model_queue.run(one_model, workers=8))

    async with Fleet.running(cluster.platform, Changes(cluster).heard) as cluster.fleet:
        await watching(cluster.client, cluster.mirrors, reconcile)


def _exporting(cluster: Cluster, election: Election) -> contextlib.AbstractAsyncContextManager[None]:
    """One that does not lead watches nothing, and so has only its own figures."""
    queues = (cluster.model_queue, cluster.gpu_queue, cluster.node_queue)
    metrics.LEADER.set_function(election.leads)
    metrics.QUEUE_DEPTH.set_function(lambda: sum(queue.depth for queue in queues))
    return exporting(
        metrics.OWN,
        HealthMetrics(cluster.gpus.values, cluster.node_faults),
        GpuMetrics(lambda: map(GpuOverview.of, cluster.gpus.values())),
        ModelMetrics(cluster.models.values, lambda replica: cluster.fleet.report(replica)),
        port=_METRICS_PORT,
    )


async def _first_reports(cluster: Cluster) -> None:
    """After a restart, models would read as not ready until their engines have been dialled."""
    fleet = cluster.fleet
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_REPORTS_SECONDS + len(cluster.pods.objects) / 50):
            while not all(map(fleet.lease, fleet.arbiters)) or any(
                is_ready(pod) and fleet.member(name) and not fleet.report(name)
                for name, pod in cluster.pods.objects.items()
            ):
                await asyncio.sleep(0.1)
