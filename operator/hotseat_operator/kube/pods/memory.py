"""What a podTemplate and a namespace allow an engine Pod of memory, and so its default pool for KV."""

import re
from collections.abc import Collection, Iterator, Sequence

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects.pod_parts import memory_request
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving
from hotseat_operator.kube.runtime.client import ApiError, Client, Kind, Object, quantity, refusal
from hotseat_operator.policy.placement.choice import Bounds
from hotseat_operator.policy.placement.host_pool import (
    REQUEST_UNIT,
    Budget,
    Ceiling,
    Shortage,
    spare_in_budget,
)

# A quota has two names for the sum of the Pods' memory requests.
_REQUESTS = {"memory", "requests.memory"}
# A quota with no other scopes than these counts every engine Pod.
_ENGINE_SCOPES = {"NotTerminating", "NotBestEffort"}
_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: (\S+), limited: (\S+)")


def request_for(size: int) -> int:
    return -(-size // REQUEST_UNIT) * REQUEST_UNIT


def template_resources(model: ModelDeployment, container: str, field: str) -> Object:
    """Returns the `limits` or the `requests` that the template gives this container."""
    containers = (model.spec.pod_template.get("spec") or {}).get("containers") or []
    found: Object = next((each for each in containers if each.get("name") == container), {})
    return (found.get("resources") or {}).get(field) or {}


def pod_ceilings(
    model: ModelDeployment, container: str, ranges: Sequence[Object], *, needs: int, peak: int
) -> Iterator[Ceiling]:
    """Yields the limits on one Pod. Without a pool, its engine asks for `needs`, and may grow to `peak`."""
    whole = (model.spec.pod_template.get("spec") or {}).get("resources") or {}
    limit = quantity(template_resources(model, container, "limits").get("memory"))
    request = quantity(template_resources(model, container, "requests").get("memory"))
    for given, taken, field in (
        (limit, peak, "limit"),
        (request, needs, "request"),
        (quantity((whole.get("limits") or {}).get("memory")), peak, "limit"),
        (quantity((whole.get("requests") or {}).get("memory")), needs, "request"),
    ):
        if given is not None:
            yield Ceiling(given - taken, f"the memory {field} in podTemplate")
    for each in ranges if limit is None else ():
        # The API server fills in a missing default from the maximum.
        for rule in each["spec"]["limits"]:
            if (default := quantity(rule.get("default", {}).get("memory"))) is not None:
                yield Ceiling(default - peak, f"LimitRange {each['metadata']['name']}")


def quota_ceilings(
    quotas: Sequence[Object], engines: dict[str, Bounds], predecessors: Collection[str], *, needs: int
) -> Iterator[Ceiling]:
    """Yields what each quota has to spare, beside the namespace's `engines`."""
    neighbours = [request_for(each.host_needs) for each in engines.values()]
    returning = sum(each.host_memory for name, each in engines.items() if name in predecessors)
    for quota in quotas:
        spec, used = quota["spec"], quota.get("status", {}).get("used", {})
        if spec.get("scopeSelector") or not _ENGINE_SCOPES.issuperset(spec.get("scopes", [])):
            continue
        for name in _REQUESTS & spec.get("hard", {}).keys():
            free = (quantity(spec["hard"][name]) or 0) - (quantity(used.get(name)) or 0)
            spare = spare_in_budget(free, request_for(needs), neighbours, returning)
            yield Ceiling(spare, f"ResourceQuota {quota['metadata']['name']}")


async def readable(client: Client, kind: Kind, namespace: str) -> Sequence[Object]:
    """Lists what the operator may. A limit that it cannot read still shows when a Pod is refused."""
    try:
        return await client.list_in(kind, [namespace], None)
    except ApiError as error:
        if error.status != 403:
            raise
        return []


async def requested_on(client: Client, node: str) -> int | None:
    """Returns what all the Pods that stay on a node request, or None if the operator may not list them."""
    try:
        pods = await client.pods_on(node)
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    return sum(memory_request(pod) for pod in pods if not (is_leaving(pod) or has_finished(pod)))


async def raise_request(client: Client, pod: Object, container: str, request: int) -> str | None:
    """Raises a running container's memory request in place, or says why it cannot."""
    found = next(each for each in pod["spec"]["containers"] if each["name"] == container)
    if {"resourceName": "memory", "restartPolicy": "RestartContainer"} in found.get("resizePolicy", []):
        return "its resizePolicy would restart it"
    resources = {"requests": {"memory": f"{request // 2**20}Mi"}}
    try:
        await client.resize(pod, {"spec": {"containers": [{"name": container, "resources": resources}]}})
    except ApiError as error:
        if error.status not in (400, 403, 404, 422):
            raise
        return "only Kubernetes 1.33 and later resize a Pod" if error.status == 404 else str(error)[:500]
    return None


def pod_refusal(model: ModelDeployment, error: ApiError) -> Problem:
    """Like `refusal`, but returns a `Shortage` if the Pod's memory may be the cause."""
    problem = refusal("Pod", error)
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
