"""Reconciles a SharedGPU: its conditions and who holds it, and the end of replicas that keep silent."""

from hotseat_operator.api.conditions import Condition, stamped
from hotseat_operator.api.shared_gpu import POOLED, SharedGPU
from hotseat_operator.arbiter.arbiter import SILENCE_SECONDS
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.objects.gpu_status import write_share
from hotseat_operator.kube.objects.pod_status import is_leaving
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.client import PODS
from hotseat_operator.policy.cordon import AGENT_SILENT, UNDEAD, assess, breaker, has_reason, news, suspicion

_AGAIN_SECONDS = 15.0


async def reconcile_gpu(cluster: Cluster, name: str) -> float | None:
    if (gpu := cluster.gpus.get(name)) is None:
        return None
    await _write_status(cluster, gpu)
    cluster.offer_changed(name)
    await _kill_the_silent(cluster, name)
    patience = cluster.heartbeats.patience(gpu.status.node)
    return min(patience, _AGAIN_SECONDS) if patience > 0 else _AGAIN_SECONDS


async def _write_status(cluster: Cluster, gpu: SharedGPU) -> None:
    name, fleet, pods = gpu.metadata.name, cluster.fleet, cluster.pods.objects
    lease, arbiter, settings = fleet.lease(name), fleet.arbiters[name], cluster.settings.health
    if lease is None:
        return
    # The clocks that found these two start again with the operator, and the findings stand.
    overdue = (
        [each.replica for each in fleet.bookings(name) if each.bytes]
        if has_reason(gpu, UNDEAD)
        else arbiter.unaccounted()
    )
    assessment = assess(
        gpu,
        settings,
        tripped=breaker(gpu, cluster.gpus.values(), settings),
        silence=cluster.heartbeats.silence(gpu.status.node, was_silent=has_reason(gpu, AGENT_SILENT)),
        undead=next((each for each in overdue if each not in pods or is_leaving(pods[each])), None),
    )
    on_cuda, injections = gpu.status.device_kind == "cuda", cluster.injections
    pooled = [_pooled(cluster, gpu)] if on_cuda else []
    conditions = stamped([assessment.healthy, assessment.cordoned, *pooled], gpu.status.conditions)
    injection = injections.on(gpu.status.node) if on_cuda and injections.detects else None
    ours = {
        "conditions": [condition.dump() for condition in conditions],
        "remedy": assessment.remedy,
        "suspicion": suspicion(map(fleet.report, arbiter.states)),
        "reservation": cluster.reservation(gpu),
        "injection": injection.dump() if injection else None,
        "holder": lease.holder,
        "transitions": lease.transitions,
        "bookings": [booking.dump() for booking in fleet.bookings(name)],
        "departedPods": arbiter.departed(),
    }
    if written := await write_share(cluster.client, labels.FIELD_MANAGER, gpu, ours):
        cluster.gpu_objects.put(written)
        for reason, message, warning in news(gpu, assessment):
            await events.record(cluster.client, written, reason, message, warning=warning)


def _pooled(cluster: Cluster, gpu: SharedGPU) -> Condition:
    node, reservation = gpu.status.node, cluster.reservation(gpu)
    faults = cluster.injections.failures if reservation else cluster.reservation_faults
    if fault := faults.get(node):
        return Condition.of(POOLED, False, fault.reason, fault.message)
    if reservation:
        return Condition.of(POOLED, True, "Reserved")
    message = (
        "no reservation holds it yet. Another workload may have it, or the chart's pool values leave it out"
    )
    return Condition.of(POOLED, False, "NotReserved", message)


async def _kill_the_silent(cluster: Cluster, name: str) -> None:
    arbiter = cluster.fleet.arbiters.get(name)
    for replica in arbiter.silent() if arbiter else []:
        pod = cluster.pods.objects.get(replica)
        if pod and (not is_leaving(pod) or pod["metadata"]["deletionGracePeriodSeconds"] > 1):
            # One second and not zero: the Pod must stay until kubelet has seen it end.
            await cluster.client.delete(PODS, pod, grace_seconds=1)
            message = f"it kept GPU {name} from others, and did not answer for {SILENCE_SECONDS:.0f} s"
            await events.record(cluster.client, pod, "Silent", message, warning=True)
