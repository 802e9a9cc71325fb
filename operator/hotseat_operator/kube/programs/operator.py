"""`hotseat operator`: it waits to be elected, and then runs the fleet, the watches and the reconcilers."""

import asyncio
import gc
import os
import signal
from functools import partial

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.views.metrics import GpuMetrics, ModelMetrics
from hotseat_operator.api.views.overview import GpuOverview
from hotseat_operator.arbiter.arbiter import Deposed
from hotseat_operator.arbiter.fleet import Fleet
from hotseat_operator.control.admission import Admission
from hotseat_operator.control.controllers import Controllers
from hotseat_operator.control.gpu_pool import GpuPool
from hotseat_operator.control.queue import log_failure
from hotseat_operator.control.triggers import Triggers
from hotseat_operator.health.metrics import HealthMetrics
from hotseat_operator.kube.gpu_access.detection import AGENT, Detector, reconcile_agent
from hotseat_operator.kube.gpu_access.hold import PoolHold
from hotseat_operator.kube.gpu_access.injections import Injections
from hotseat_operator.kube.gpu_access.node_faults import NodeFaults
from hotseat_operator.kube.gpu_access.provider import ClusterGpus
from hotseat_operator.kube.gpu_access.reserver import Reserver
from hotseat_operator.kube.objects.cluster_state import ClusterState, PodWriter
from hotseat_operator.kube.objects.gateway_key import GatewayKey
from hotseat_operator.kube.objects.heartbeats import Heartbeats
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.objects.wakes import receive_wakes
from hotseat_operator.kube.pods.control_key import ControlKeys
from hotseat_operator.kube.pods.gateway_routes import GatewayRoutes
from hotseat_operator.kube.pods.platform import ClusterPlatform
from hotseat_operator.kube.pods.pod_runtime import PodRuntime
from hotseat_operator.kube.pods.services import Services
from hotseat_operator.kube.pods.status import StatusWriter
from hotseat_operator.kube.pods.upgrades import Upgrades, release_of
from hotseat_operator.kube.programs.changes import Changes
from hotseat_operator.kube.runtime import metrics
from hotseat_operator.kube.runtime.client import DEPLOYMENTS, ApiError, Client, Object
from hotseat_operator.kube.runtime.election import Election
from hotseat_operator.kube.runtime.side_ports import answering_probes, exporting
from hotseat_operator.kube.runtime.watch import watching
from hotseat_shared.http.sockets import allow_many_connections

_METRICS_PORT = 8080


async def run_operator(settings: Settings) -> None:
    allow_many_connections()
    # The caches hold millions of objects and no cycles, and a full collection would stop every swap.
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
        state = ClusterState(settings)
        client.may_write = election.leads
        metrics.LEADER.set_function(election.leads)

        async def run_for_leader() -> None:
            await election.win()
            async with asyncio.TaskGroup() as tasks:
                keeping = tasks.create_task(election.keep())
                keys = await ControlKeys.load(client, settings, owner)
                await _lead(client, state, settings, keys, owner | {"controller": True})
                keeping.cancel()

        async with answering_probes(state.caches), exporting(metrics.OWN, port=_METRICS_PORT):
            running = asyncio.create_task(run_for_leader())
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


async def _lead(
    client: Client, state: ClusterState, settings: Settings, keys: ControlKeys, owner: Object
) -> None:
    """Builds the whole operator, and runs it until a signal."""
    platform = ClusterPlatform(client, settings, state.gpus.get)
    async with Fleet.running(platform) as fleet:
        # What is known of the nodes and their GPUs.
        heartbeats, injections = Heartbeats(seconds(settings.health.agent_timeout)), Injections(settings.gpu)
        faults = NodeFaults(state, heartbeats, injections, settings.namespace)
        pool = GpuPool(ClusterGpus(client, state, heartbeats, injections, faults), fleet)

        # The way from a watch to the queues.
        admission = Admission(settings.caps)
        triggers = Triggers(fleet, pool, admission, batch_writes=True)
        changes = Changes(state, triggers, admission, fleet, platform, heartbeats, injections, keys)

        # Only the leader watches, so only the leader exports these.
        queues = (triggers.model_queue, triggers.gpu_queue, changes.node_queue)
        metrics.QUEUE_DEPTH.set_function(lambda: sum(queue.depth for queue in queues))
        metrics.OWN.register(HealthMetrics(state.gpus.values, faults.of_agents))
        metrics.OWN.register(GpuMetrics(lambda: map(GpuOverview.of, state.gpus.values())))
        metrics.OWN.register(ModelMetrics(admission.models.values, fleet.report))

        pods, node_changed = PodWriter(client, state.pods), changes.node_changed
        reserver = Reserver(client, state, settings, owner, heartbeats, injections, faults, node_changed)
        detector = Detector(pods, state, settings, owner, injections, node_changed)
        hold = PoolHold(client, state, settings.namespace, owner, triggers.review_models)

        async def reconcile_node(name: str) -> float | None:
            pauses = [await reserver.reconcile(name), await detector.reconcile(name)]
            await faults.show(client, name)
            return min(filter(None, pauses), default=None)

        def rotated(upgrades: Upgrades) -> None:
            """A new key makes a new release, so engines are replaced as in an upgrade."""
            upgrades.release = release_of(settings, keys.ring.current)
            triggers.review_models()

        async def reconcile() -> None:
            await hold.recall()
            await keys.end_locked_out(state)
            # After a restart, models would read as not ready until their engines have been dialled.
            await fleet.catch_up()
            upgrades = Upgrades(state, admission.models, release_of(settings, keys.ring.current))
            status = StatusWriter(client, state, admission, fleet)
            routes = GatewayRoutes(client, state, admission.models, triggers.model_queue)
            services = Services(client, state.services, routes, triggers.model_queue)
            runtime = PodRuntime(
                client, state, settings, keys, injections, upgrades, status, services, changes.node_queue.add
            )
            controllers = Controllers(runtime, fleet, pool, admission, triggers, settings.health)
            agent = partial(reconcile_agent, client, settings, injections)
            changes.agent_queue.add(AGENT)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(keys.keep(state, partial(rotated, upgrades)))
                tasks.create_task(GatewayKey(client, settings.namespace).keep(owner, fleet.set_gateway_key))
                tasks.create_task(hold.run())
                tasks.create_task(changes.agent_queue.run(agent, workers=1, failed=_count_failure))
                tasks.create_task(changes.node_queue.run(reconcile_node, workers=2, failed=_count_failure))
                tasks.create_task(routes.queue.run(routes.reconcile, workers=8, failed=_count_failure))
                tasks.create_task(controllers.run(_count_failure))
                wake = controllers.autoscaler.wake
                tasks.create_task(receive_wakes(client, state.leases, settings.namespace, owner, wake))

        await watching(client, state.caches, reconcile)


def _count_failure(key: str, error: Exception, delay: float) -> None:
    metrics.RECONCILE_ERRORS.inc()
    log_failure(key, error, delay, expected=isinstance(error, ApiError))
