"""Reconciles a SharedGPU: the operator's part of its status, and the end of replicas that keep silent."""

from hotseat_operator.api.conditions import Condition
from hotseat_operator.arbiter.arbiter import SILENCE_SECONDS
from hotseat_operator.kube import events
from hotseat_operator.kube.client import PODS
from hotseat_operator.kube.cluster import UNDEAD, Cluster
from hotseat_operator.kube.gpu_status import write_share
from hotseat_operator.kube.pod_state import is_leaving

_AGAIN_SECONDS = 15.0


async def reconcile_gpu(cluster: Cluster, name: str) -> float | None:
    if name not in cluster.gpus:
        return None
    await _write_status(cluster, name)
    await _kill_the_silent(cluster, name)
    return _AGAIN_SECONDS


async def _write_status(cluster: Cluster, name: str) -> None:
    gpu, fleet = cluster.gpus[name], cluster.fleet
    lease = fleet.lease(name)
    if lease is None:
        return
    pods = cluster.pods.objects
    undead = [
        each for each in fleet.arbiters[name].unaccounted() if each not in pods or is_leaving(pods[each])
    ]
    if undead:
        cordoned = Condition.of(
            "Cordoned", True, UNDEAD, f"Pod {undead[0]} was deleted, and may still hold memory"
        )
    elif gpu.spec.unschedulable:
        cordoned = Condition.of("Cordoned", True, "Administrator", "spec.unschedulable is set")
    else:
        cordoned = Condition.of("Cordoned", False, "InService")
    ours = {
        "reservation": cluster.reservation(gpu),
        "holder": lease.holder,
        "transitions": lease.transitions,
        "bookings": [booking.dump() for booking in fleet.bookings(name)],
        "departedPods": fleet.arbiters[name].departed(),
    }
    await write_share(cluster.client, "hotseat-operator", gpu, ours, cordoned)


async def _kill_the_silent(cluster: Cluster, name: str) -> None:
    arbiter = cluster.fleet.arbiters.get(name)
    for replica in arbiter.silent() if arbiter else []:
        pod = cluster.pods.objects.get(replica)
        if pod and (not is_leaving(pod) or pod["metadata"]["deletionGracePeriodSeconds"] > 1):
            # One second and not zero: the Pod must stay until kubelet has seen it end.
            await cluster.client.delete(PODS, pod, grace_seconds=1)
            message = f"it kept GPU {name} from others, and did not answer for {SILENCE_SECONDS:.0f} s"
            await events.record(cluster.client, pod, "Silent", message, warning=True)
