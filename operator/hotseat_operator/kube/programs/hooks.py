"""What the chart runs as Jobs: before an uninstall, and for `helm test`."""

import asyncio
import logging
import time

import aiohttp

from hotseat_operator.api.conditions import STALLED, Condition, find, stamped
from hotseat_operator.api.model_deployment import BLOCKED, PROGRESSING, STUCK, ModelDeployment
from hotseat_operator.api.shared_gpu import POOLED, SharedGPU
from hotseat_operator.api.views.checks import Check
from hotseat_operator.kube.doctor.checks import check_installation
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import WAS_UNINSTALLED
from hotseat_operator.kube.objects.pod_status import is_leaving
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.objects.stored import parse_model
from hotseat_operator.kube.pods.control_key import key_in_use
from hotseat_operator.kube.pods.upgrades import release_of
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import DEPLOYMENTS, GPUS, LEASES, MODELS, PODS, Client, Object
from hotseat_operator.policy.lifecycle.progress import is_observed
from hotseat_operator.policy.lifecycle.revisions import to_fall_back_on
from hotseat_operator.policy.lifecycle.status import summarize

log = logging.getLogger(__name__)

# Both are well within the five minutes that helm waits.
_DRAIN_SECONDS, _GONE_SECONDS = 180, 210.0
_CHECK_SECONDS = 120.0
# `helm test` shows the other checks too, but a pool serves with a node or two amiss.
_DECISIVE = {"leader", "pool", "probe", "gateway", "hold", "rollout"}
_FIELD_MANAGER = "hotseat-uninstall"


async def stop_engines(client: Client, settings: Settings) -> None:
    """Ends the engines while their GPUs are still reserved. A running operator lets them finish first."""
    lease: Object = {}
    if operator := await client.get(DEPLOYMENTS, settings.namespace, settings.deployment):
        lease = {
            "namespace": settings.namespace,
            "name": labels.UNINSTALLING,
            "labels": {labels.ROLE: labels.UNINSTALLING},
            "ownerReferences": [DEPLOYMENTS.reference(settings.deployment, operator["metadata"]["uid"])],
        }
        await client.apply(LEASES, {"metadata": lease}, _FIELD_MANAGER)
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
    if lease:
        lease["annotations"] = {labels.ENGINES_ENDED: "true"}
        await client.apply(LEASES, {"metadata": lease}, _FIELD_MANAGER)
        # By then the operator has written whatever it had begun to.
        await asyncio.sleep(1)
    await _mark_uninstalled(client, settings)


async def _mark_uninstalled(client: Client, settings: Settings) -> None:
    """Writes the statuses that stay behind. A model keeps what the next install starts from."""
    for body in await client.list_in(MODELS, settings.watch_namespaces):
        if model := parse_model(body):
            working = model.status.working_revision
            kept = {
                "sizing": model.status.sizing,
                "resolved_revision": model.status.resolved_revision,
                "working_revision": working and working.model_copy(update={"replicas": 0}),
            }
            status = summarize(model, [], unplaced=WAS_UNINSTALLED).model_copy(update=kept)
            await client.set_status(MODELS, body, status.dump())
    unpooled = Condition.of(POOLED, False, WAS_UNINSTALLED.reason, WAS_UNINSTALLED.message)
    for body in (await client.list(GPUS))["items"]:
        before = SharedGPU.model_validate(body).status
        conditions = [each for each in before.conditions if each.type in ("Healthy", "Cordoned")]
        conditions = stamped([*conditions, unpooled], before.conditions)
        freed = {"conditions": conditions, "reservation": None, "holder": None, "bookings": []}
        await client.set_status(GPUS, body, before.model_copy(update=freed).dump())


async def check(client: Client, settings: Settings) -> tuple[list[Check], bool]:
    """Runs the doctor's checks and its own, allowing time to start. Also returns whether they pass."""
    deadline = time.monotonic() + _CHECK_SECONDS
    while True:
        checks = [*await check_installation(client, settings), await _gateway(settings)]
        models = list(filter(None, map(parse_model, await client.list_in(MODELS, settings.watch_namespaces))))
        release = release_of(settings, await key_in_use(client, settings.namespace))
        checks += check_rollouts(models, release)
        failed = {check.name for check in checks if check.result == "failed"} & _DECISIVE
        is_pending = any(_is_pending(model, release) for model in models)
        # Waiting mends neither a stuck rollout nor a held pool. If only a probe has failed, all has started.
        if (
            failed & {"rollout", "hold"}
            or (failed <= {"probe"} and not is_pending)
            or time.monotonic() > deadline
        ):
            return checks, not failed
        await asyncio.sleep(1)


def check_rollouts(models: list[ModelDeployment], release: str) -> list[Check]:
    """A change that has failed fails the test. A model that has never worked is only its owner's trouble."""
    checks = []
    for model in models:
        status, stalled = model.status, find(model.status.conditions, STALLED)
        cause = f"{stalled.reason}: {stalled.message}" if stalled else f"{status.reason}: {status.message}"
        if _is_pending(model, release):
            checks.append(Check.warning("rollout", f"that of model {model.key} is still under way"))
        elif status.rollout == STUCK:
            checks.append(Check.failed("rollout", f"that of model {model.key} is stuck. {cause}"))
        elif status.rollout == BLOCKED:
            checks.append(Check.warning("rollout", f"that of model {model.key} is blocked. {cause}"))
    return checks or [Check.ok("rollout", "none is stuck")]


def _is_pending(model: ModelDeployment, release: str) -> bool:
    """Whether it is too early to say how a change will end."""
    is_changing = model.status.rollout == PROGRESSING and to_fall_back_on(model, release) is not None
    return is_changing or not is_observed(model, release)


async def _gateway(settings: Settings) -> Check:
    url = f"http://hotseat-gateway.{settings.namespace}.svc/health"
    try:
        async with aiohttp.request("GET", url, raise_for_status=True, timeout=aiohttp.ClientTimeout(5)):
            return Check.ok("gateway", "it answers")
    except (aiohttp.ClientError, TimeoutError) as error:
        return Check.failed("gateway", f"the gateway does not answer: {str(error) or 'timed out'}")
