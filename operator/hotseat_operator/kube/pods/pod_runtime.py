"""Reconciles a ModelDeployment: expose it, roll its Pods out, guard them, and write one status."""

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment, Status
from hotseat_operator.api.pod_template import template_fault
from hotseat_operator.control.gpu_pool import Sites
from hotseat_operator.control.placer import Placer
from hotseat_operator.control.rollout import Rollout
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.pods import builders
from hotseat_operator.kube.pods.guards import guard
from hotseat_operator.kube.pods.services import expose
from hotseat_operator.kube.pods.sizing import Sizer
from hotseat_operator.kube.pods.upgrades import Upgrades
from hotseat_operator.kube.replicas import Replicas
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import MODELS, ApiError, Object, refusal
from hotseat_operator.policy.lifecycle.status import UNDER_WAY, summarize

# What is stuck may be waiting for something that no watch of ours sees, such as a quota or a claim.
_STUCK_SECONDS = 10.0
_SETTLED_SECONDS = 300.0
_QUIET_REASONS = {*UNDER_WAY, "Scheduled", "Complete", "AsExpected"}


async def reconcile_model(cluster: Cluster, sites: Sites, upgrades: Upgrades, key: str) -> float | None:
    if (model := cluster.models.get(key)) is None:
        return None
    body, obstacle, reaches = cluster.model_objects.objects[key], _obstacle(cluster, model), []
    try:
        reaches = [] if obstacle else await cluster.storage.prepare(model)
    except ApiError as error:
        obstacle = refusal("PersistentVolumeClaim", error)
    replicas, placer = Replicas(cluster, model), Placer(cluster, sites, model, reaches)
    sizer = Sizer(cluster, model, placer)

    unexposed = await expose(cluster, model)
    unplaced = await Rollout(cluster, model, body, replicas, sizer, placer, upgrades, obstacle).advance()
    facts = list(map(replicas.facts, replicas.staying()))
    unguarded = await guard(cluster, model, facts)
    lessened = unguarded or cluster.admission.cuts.get(key)
    summary = summarize(model, facts, unplaced=unplaced, unexposed=unexposed, lessened=lessened)
    more = {
        "url": None if unexposed else f"http://{model.service_name}.{model.metadata.namespace}.svc/v1",
        "resolved_revision": sizer.revision,
        "selector": ",".join(f"{name}={value}" for name, value in builders.engine_selector(model).items()),
        "sizing": sizer.latest,
    }
    await _write_status(cluster, model, body, summary.model_copy(update=more))
    await sizer.clear()
    await _announce_crashes(cluster, model, body)
    stuck = unplaced or unexposed or unguarded or any(each.trouble for each in facts)
    return _STUCK_SECONDS if stuck else _SETTLED_SECONDS


def _obstacle(cluster: Cluster, model: ModelDeployment) -> Problem | None:
    if cluster.uninstalling:
        undo = (
            f"If that was called off, delete the Lease {labels.UNINSTALLING} in {cluster.settings.namespace}."
        )
        return Problem("Uninstalled", f"Hotseat is being uninstalled. {undo}")
    fault = template_fault(model.spec.pod_template, cluster.settings.gpu.cdi.annotation_prefix)
    return Problem("InvalidPodTemplate", fault) if fault else None


async def _write_status(cluster: Cluster, model: ModelDeployment, body: Object, status: Status) -> None:
    if _gist(status) == _gist(model.status):
        return
    cluster.wrote_status(await cluster.client.set_status(MODELS, body, status.dump()))
    news = {}
    for condition in status.conditions:
        before = find(model.status.conditions, condition.type)
        if condition.reason not in _QUIET_REASONS and (before is None or before.reason != condition.reason):
            news[condition.reason] = condition.message
    for reason, message in news.items():
        await events.record(
            cluster.client, body, reason, message, warning=reason not in ("Ready", "ScaledToZero")
        )


async def _announce_crashes(cluster: Cluster, model: ModelDeployment, body: Object) -> None:
    for pod in cluster.pods_of(model, "engine"):
        if report := cluster.fleet.report(key_of(pod)):
            told = cluster.told_crashes.get(key_of(pod), set())
            cluster.told_crashes[key_of(pod)] = {crash.id for crash in report.crashes}
            for crash in (crash for crash in report.crashes if crash.id not in told):
                message = f"Pod {pod['metadata']['name']}, {crash.message}"
                await events.record(cluster.client, body, crash.reason, message, warning=True, once=crash.id)


def _gist(status: Status) -> Object:
    """A status less what changes with every request, and is not worth a write by itself."""
    gist = status.dump()
    for replica in gist["replicas"]:
        replica["requests"] = bool(replica["requests"])
    return gist
