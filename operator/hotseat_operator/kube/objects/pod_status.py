"""What a Pod's status says."""

import re
from datetime import UTC, datetime

from hotseat_engine.contract import Problem
from hotseat_operator.api.conditions import Condition, find
from hotseat_operator.kube.objects.pod_parts import memory_request, nodes_of
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.placement.host_pool import Budget, Shortage

_PASSING = {"ContainerCreating", "PodInitializing"}
_NOT_STARTED = {"CreateContainerError", "RunContainerError", "StartError"}


def is_leaving(body: Object) -> bool:
    return "deletionTimestamp" in body["metadata"]


def is_ready(body: Object) -> bool:
    """Whether a Pod or a Node has the condition Ready."""
    conditions = body.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def has_finished(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def has_ended(pod: Object) -> bool:
    """Whether its kubelet has seen every container stop for good. Others too may set the phase."""
    return has_finished(pod) and not any("running" in each.get("state", {}) for each in _containers(pod))


def base_url(pod: Object, port: int) -> str | None:
    address = pod.get("status", {}).get("podIP")
    return address and (f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}")


def termination(pod: Object, container: str) -> Object | None:
    ended: Object | None = _container(pod, container).get("state", {}).get("terminated")
    return ended


def age(pod: Object) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])).total_seconds()


def unschedulable_for(pod: Object) -> float | None:
    scheduled = find(conditions_of(pod), "PodScheduled")
    return age(pod) if scheduled and not scheduled.holds else None


def trouble(pod: Object) -> Problem | None:
    """Returns why the Pod is not running, where that takes more than a moment to pass."""
    name = pod["metadata"]["name"]
    if has_finished(pod):
        status = pod["status"]
        reason = status.get("reason", "PodEnded")
        message = f"Pod {name} has ended: {status.get('message', status['phase'])}"
        # kubelet gives this reason when it refuses a Pod that the scheduler has sent it.
        return _shortage(pod, reason, message) if reason == "OutOfmemory" else Problem(reason, message)
    scheduled = find(conditions_of(pod), "PodScheduled")
    if scheduled and not scheduled.holds:
        message = f"Pod {name} cannot be scheduled: {scheduled.message}"
        lacks_memory = "Insufficient memory" in scheduled.message
        return _shortage(pod, "NoHostMemory", message) if lacks_memory else Problem("Unschedulable", message)
    return next(filter(None, (waiting_trouble(pod, each["name"]) for each in _containers(pod))), None)


def _shortage(pod: Object, reason: str, message: str) -> Shortage:
    """It names the Pod's node, if the Pod is tied to one and lacks nothing else there, such as CPUs."""
    nodes = nodes_of(pod)
    mendable = len(nodes) == 1 and not re.search(r"Insufficient (?!memory)", message)
    missing = {Budget("node", nodes[0]): 0} if mendable else {}
    return Shortage(reason, message, missing=missing, requested=memory_request(pod))


def was_oom_killed(pod: Object, name: str) -> bool:
    container = _container(pod, name)
    states = (container.get(field, {}) for field in ("state", "lastState"))
    return any(state.get("terminated", {}).get("reason") == "OOMKilled" for state in states)


def waiting_trouble(pod: Object, name: str) -> Problem | None:
    """Returns why this container waits, where that takes more than a moment to pass."""
    container = _container(pod, name)
    waiting = container.get("state", {}).get("waiting", {})
    if not waiting.get("reason") or waiting["reason"] in _PASSING:
        return None
    last_log = container.get("lastState", {}).get("terminated", {}).get("message", "").strip()[-500:]
    return Problem(
        waiting["reason"], f"Pod {pod['metadata']['name']}: {last_log or waiting.get('message', '')}"
    )


def failed_starts(pod: Object, name: str) -> int:
    """Counts the tries to start this container, if the last one failed. Otherwise it returns 0."""
    container = _container(pod, name)
    state = container.get("state", {})
    last = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
    reasons = {state.get("waiting", {}).get("reason"), last.get("reason")}
    return 1 + container["restartCount"] if "running" not in state and reasons & _NOT_STARTED else 0


def conditions_of(body: Object) -> list[Condition]:
    return [
        Condition.model_validate({"reason": ""} | each)
        for each in body.get("status", {}).get("conditions", [])
    ]


def _container(pod: Object, name: str) -> Object:
    return next((each for each in _containers(pod) if each["name"] == name), {})


def _containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
