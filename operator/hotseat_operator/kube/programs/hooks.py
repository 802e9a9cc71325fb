"""What the chart runs as Jobs: before an uninstall, and for `helm test`."""

import asyncio
import logging
import time

import aiohttp

from hotseat_engine.contract import Problem
from hotseat_operator.api.checks import Check
from hotseat_operator.kube.doctor.checks import check_installation
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pod_status import is_leaving
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import DEPLOYMENTS, LEASES, MODELS, PODS, Client
from hotseat_operator.policy.lifecycle.status import summarize

log = logging.getLogger(__name__)

# Both are well within the five minutes that helm waits.
_DRAIN_SECONDS, _GONE_SECONDS = 180, 210.0
_CHECK_SECONDS = 120.0
# `helm test` shows the other checks too, but a pool serves with a node or two amiss.
_DECISIVE = {"leader", "pool", "probe", "gateway"}


async def stop_engines(client: Client, settings: Settings) -> None:
    """Ends the engines while their GPUs are still reserved. A running operator lets them finish first."""
    if operator := await client.get(DEPLOYMENTS, settings.namespace, settings.deployment):
        metadata = {
            "namespace": settings.namespace,
            "name": labels.UNINSTALLING,
            "labels": {labels.ROLE: labels.UNINSTALLING},
            "ownerReferences": [DEPLOYMENTS.reference(settings.deployment, operator["metadata"]["uid"])],
        }
        await client.apply(LEASES, {"metadata": metadata}, "hotseat-uninstall")
    deadline = time.monotonic() + _GONE_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(1)
        pods = await client.list_in(PODS, settings.watch_namespaces, f"{labels.ROLE} in (engine,sizing)")
        if not pods:
            break
        for pod in pods:
            grace = min(pod["spec"]["terminationGracePeriodSeconds"], _DRAIN_SECONDS)
            if not is_leaving(pod) or pod["metadata"]["deletionGracePeriodSeconds"] > grace:
                await client.delete(PODS, pod, grace_seconds=grace)
    else:
        log.warning("these Pods have yet to end; check their nodes: %s", ", ".join(map(key_of, pods)))
    gone = Problem("Uninstalled", "Hotseat was uninstalled. The model returns when it is installed again.")
    for body in await client.list_in(MODELS, settings.watch_namespaces):
        if model := parse_model(body):
            kept = {"sizing": model.status.sizing, "resolved_revision": model.status.resolved_revision}
            await client.set_status(
                MODELS, body, summarize(model, [], unplaced=gone).model_copy(update=kept).dump()
            )


async def check(client: Client, settings: Settings) -> tuple[list[Check], bool]:
    """Runs the doctor's checks and the gateway's, allowing time to start. Also returns whether they pass."""
    deadline = time.monotonic() + _CHECK_SECONDS
    while True:
        checks = [*await check_installation(client, settings), await _gateway(settings)]
        failed = {check.name for check in checks if check.result == "failed"} & _DECISIVE
        # If only a probe has failed, all has started, and waiting changes nothing.
        if failed <= {"probe"} or time.monotonic() > deadline:
            return checks, not failed
        await asyncio.sleep(1)


async def _gateway(settings: Settings) -> Check:
    url = f"http://hotseat-gateway.{settings.namespace}.svc/health"
    try:
        async with aiohttp.request("GET", url, raise_for_status=True, timeout=aiohttp.ClientTimeout(5)):
            return Check.ok("gateway", "it answers")
    except (aiohttp.ClientError, TimeoutError) as error:
        return Check.failed("gateway", f"the gateway does not answer: {str(error) or 'timed out'}")
