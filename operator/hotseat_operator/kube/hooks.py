"""What the chart runs as Jobs: before an uninstall, and for `helm test`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp

from hotseat_engine.contract import Problem
from hotseat_operator.kube import election, labels
from hotseat_operator.kube.client import DEPLOYMENTS, GPUS, LEASES, MODELS, PODS, Client
from hotseat_operator.kube.mirror import key_of
from hotseat_operator.kube.pod_state import is_leaving
from hotseat_operator.kube.settings import Settings
from hotseat_operator.kube.stored import parse_model
from hotseat_operator.policy.summary import summarize

log = logging.getLogger(__name__)

# Both well within the five minutes that helm waits.
_DRAIN_SECONDS, _GONE_SECONDS = 180, 210.0
_CHECK_SECONDS = 120.0


async def stop_engines(client: Client, settings: Settings) -> None:
    """Ends them while their GPUs are still reserved. The operator gives them turns to finish, if it runs."""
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


async def check(client: Client, settings: Settings) -> list[str]:
    """What is wrong with the installation, after each part has had a while to start."""

    async def leader() -> str | None:
        first = await client.get(LEASES, settings.namespace, election.LEASE)
        await asyncio.sleep(4)
        second = await client.get(LEASES, settings.namespace, election.LEASE)
        renewed = second and second != first and second["spec"].get("holderIdentity")
        return None if renewed else "no operator leads. Read the logs of deployment/hotseat-operator."

    async def pool() -> str | None:
        statuses = [gpu.get("status", {}) for gpu in (await client.list(GPUS))["items"]]
        if any(
            each.get("conditions") and (each.get("reservation") or each["deviceKind"] == "cpu")
            for each in statuses
        ):
            return None
        return "the pool has no GPU. Check the chart's pool values, and the logs of daemonset/hotseat-agent."

    async def gateway() -> str | None:
        try:
            async with aiohttp.request(
                "GET",
                f"http://hotseat-gateway.{settings.namespace}.svc/health",
                raise_for_status=True,
                timeout=aiohttp.ClientTimeout(5),
            ):
                return None
        except (aiohttp.ClientError, TimeoutError) as error:
            return f"the gateway does not answer: {str(error) or 'timed out'}"

    return list(filter(None, await asyncio.gather(*map(_patiently, (leader, pool, gateway)))))


async def _patiently(probe: Callable[[], Awaitable[str | None]]) -> str | None:
    deadline = time.monotonic() + _CHECK_SECONDS
    while (fault := await probe()) and time.monotonic() < deadline:
        await asyncio.sleep(1)
    return fault
