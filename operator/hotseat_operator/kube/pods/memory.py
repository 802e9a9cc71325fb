"""What a podTemplate and a namespace allow an engine Pod of memory, and so its default pool for KV."""

import re
from collections.abc import Collection, Iterator

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.runtime import OverQuota
from hotseat_operator.kube.objects.pod_parts import memory_request
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving
from hotseat_operator.kube.pods.resources import HEADROOM, MEMORY, NamespaceLimits, request_for
from hotseat_operator.kube.runtime.client import ApiError, Client, Object, quantity, refusal
from hotseat_operator.policy.placement.choice import Bounds
from hotseat_operator.policy.placement.host_pool import (
    Budget,
    Ceiling,
    Shortage,
    spare_in_budget,
)

# A quota has two names for the sum of the Pods' memory requests.
_REQUESTS = {"memory", "requests.memory"}
_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: (\S+), limited: (\S+)")


def template_resources(model: ModelDeployment, container: str) -> Object:
    """Returns the `requests` and the `limits` that the template gives this container."""
    containers = (model.spec.pod_template.get("spec") or {}).get("containers") or []
    found: Object = next((each for each in containers if each.get("name") == container), {})
    return {field: (found.get("resources") or {}).get(field) or {} for field in ("requests", "limits")}


def given_resources(model: ModelDeployment, container: str, defaults: Object) -> Object:
    """Adds the chart's `defaults` for each resource that the template does not name, so none clashes."""
    own = template_resources(model, container)
    named = own["requests"].keys() | own["limits"].keys()
    return {
        field: {name: value for name, value in (defaults.get(field) or {}).items() if name not in named}
        | part
        for field, part in own.items()
    }


def pod_ceilings(
    model: ModelDeployment,
    container: str,
    defaults: Object,
    limits: NamespaceLimits,
    *,
    needs: int,
    peak: int,
) -> Iterator[Ceiling]:
    """Yields the limits on one Pod. Without a pool, its engine asks for `needs`, and may grow to `peak`."""
    whole = (model.spec.pod_template.get("spec") or {}).get("resources") or {}
    given, own = given_resources(model, container, defaults), template_resources(model, container)
    source = "podTemplate" if any(MEMORY in part for part in own.values()) else "the chart's engine.resources"
    for resources, where in ((given, source), (whole, "podTemplate")):
        for field, taken in (("limit", peak), ("request", needs)):
            if (size := quantity((resources.get(f"{field}s") or {}).get(MEMORY))) is not None:
                yield Ceiling(size - taken, f"the memory {field} in {where}")
    if quantity(given["limits"].get(MEMORY)) is None:
        # A default that is too small for the engine is not left to apply.
        applying = [(name, size) for name, size in limits.rules("default", MEMORY) if size >= peak]
        for name, size in applying or limits.rules("max", MEMORY):
            yield Ceiling(size - peak, f"LimitRange {name}")
        for name, free in () if applying else limits.free(f"limits.{MEMORY}", {}):
            yield Ceiling(spare_in_budget(free, peak, [peak + HEADROOM], 0), f"ResourceQuota {name}")


def quota_ceilings(
    limits: NamespaceLimits, engines: dict[str, Bounds], predecessors: Collection[str], *, needs: int
) -> Iterator[Ceiling]:
    """Yields what each quota on requests has to spare, beside the namespace's `engines`."""
    neighbours = [request_for(each.host_needs) for each in engines.values()]
    returning = sum(each.host_memory for name, each in engines.items() if name in predecessors)
    for counted in _REQUESTS:
        for name, free in limits.free(counted, {}):
            spare = spare_in_budget(free, request_for(needs), neighbours, returning)
            yield Ceiling(spare, f"ResourceQuota {name}")


async def requested_on(client: Client, node: str) -> int | None:
    """Returns what all the Pods that stay on a node request, or None if the operator may not list them."""
    try:
        pods = await client.pods_on(node)
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    return sum(memory_request(pod) for pod in pods if not (is_leaving(pod) or has_finished(pod)))


async def raise_request(
    client: Client, pod: Object, container: str, request: int, *, and_limit: bool
) -> str | None:
    """Raises a running container's memory request in place, or says why it cannot.

    With `and_limit`, a limit that it has grows by as much, if the namespace allows that.
    """
    found = next(each for each in pod["spec"]["containers"] if each["name"] == container)
    if {"resourceName": "memory", "restartPolicy": "RestartContainer"} in found.get("resizePolicy", []):
        return "its resizePolicy would restart it"
    resources = {"requests": {MEMORY: f"{request // 2**20}Mi"}}
    before, limit = (
        quantity(found["resources"].get(field, {}).get(MEMORY)) for field in ("requests", "limits")
    )
    if and_limit and before and limit:
        resources["limits"] = {MEMORY: str(limit + max(request - before, 0))}
    try:
        await client.resize(pod, {"spec": {"containers": [{"name": container, "resources": resources}]}})
    except ApiError as error:
        if error.status not in (400, 403, 404, 422):
            raise
        if "limits" in resources:
            return await raise_request(client, pod, container, request, and_limit=False)
        return "only Kubernetes 1.33 and later resize a Pod" if error.status == 404 else str(error)[:500]
    return None


def pod_refusal(model: ModelDeployment, error: ApiError) -> Problem:
    """Like `refusal`, but returns a `Shortage` if the Pod's memory may be the cause."""
    problem = refusal("Pod", error)
    if quota := re.search(r"(?:exceeded|failed) quota: ([^\s,:]+)", str(error)):
        cause = f"ResourceQuota {quota[1]} in {model.metadata.namespace} does not admit the model's Pod"
        advice = "Raise the quota, or change the resources in podTemplate."
        problem = OverQuota(problem.reason, f"{cause}: {str(error)[:800]}. {advice}")
    if "memory" not in str(error):
        return problem
    missing: dict[Budget, int] = {}
    if exceeded := _EXCEEDED.search(str(error)):
        requested, used, limited = (dict(re.findall(r"([^=,]+)=([^,]+)", part)) for part in exceeded.groups())
        if requested.keys() <= _REQUESTS:
            missing[Budget("namespace", model.metadata.namespace)] = max(
                (quantity(requested[name]) or 0)
                + (quantity(used.get(name)) or 0)
                - (quantity(limited.get(name)) or 0)
                for name in requested
            )
    return Shortage(problem.reason, problem.message, missing=missing)
