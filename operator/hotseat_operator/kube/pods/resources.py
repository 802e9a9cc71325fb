"""Gives a Pod's container the requests and limits that its namespace's LimitRanges and quotas admit.

A limit only ever slows or kills an engine, so it is set only where the namespace calls for one.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from hotseat_operator.api.model_deployment import Requirement
from hotseat_operator.api.pod_template import merged
from hotseat_operator.kube.runtime.client import (
    LIMIT_RANGES,
    QUOTAS,
    ApiError,
    Client,
    Kind,
    Object,
    quantity,
)
from hotseat_operator.policy.placement.host_pool import REQUEST_UNIT

CPU, MEMORY, DISK = "cpu", "memory", "ephemeral-storage"
# An engine's memory is estimated, so a limit that is chosen for it leaves this much more where it can.
HEADROOM = 2**30
_FIELDS = ("requests", "limits")
_MiB = 2**20
# Amounts of CPU are in thousandths of a core, and the others in bytes.
_LEAST_CPU, _CORE = 250, 1000


@dataclass(frozen=True)
class Need:
    """What a limit has to allow. `least` is taken even if a quota then refuses it."""

    least: int
    ideal: int
    # A LimitRange's default is left to apply if it is at least this.
    enough: int


SIZING_NEEDS = {CPU: Need(_LEAST_CPU, _CORE, _CORE // 2), MEMORY: Need(512 * _MiB, 2**30, 512 * _MiB)}


def engine_needs(gpus: int, peak: int, disk: int) -> dict[str, Need]:
    """The front and each rank can keep a core busy. `disk` leaves adapters and compiled kernels out."""
    cores, peak, disk = (1 + gpus) * _CORE, request_for(peak), request_for(disk)
    needs = {CPU: Need(_LEAST_CPU, cores, cores), MEMORY: Need(peak, peak + HEADROOM, peak)}
    return needs | ({DISK: Need(disk, 2 * disk, disk)} if disk else {})


def request_for(size: int) -> int:
    return -(-size // REQUEST_UNIT) * REQUEST_UNIT


def amount(resource: str, value: object) -> int | None:
    return quantity(value, scale=_CORE if resource == CPU else 1)


@dataclass(frozen=True)
class NamespaceLimits:
    """A namespace's LimitRanges and ResourceQuotas."""

    ranges: Sequence[Object] = ()
    quotas: Sequence[Object] = ()

    @classmethod
    async def read(cls, client: Client, namespace: str) -> Self:
        return cls(
            *await asyncio.gather(*(_readable(client, kind, namespace) for kind in (LIMIT_RANGES, QUOTAS)))
        )

    def fit(self, pod: Object, needs: dict[str, Need], fixed: Object) -> Object:
        """Adjusts the Pod's first container. It leaves the `fixed` resources, which the user has written."""
        container, whole = pod["spec"]["containers"][0], pod["spec"].get("resources") or {}
        resources = container.get("resources") or {}
        for resource, need in needs.items():
            if any(resource in (part or {}) for part in whole.values()):
                continue
            before = [amount(resource, (resources.get(field) or {}).get(resource)) for field in _FIELDS]
            after = self._fitted(
                pod, resource, need, *before, fixed=resource in (fixed.get("requests") or {})
            )
            for field, old, new in zip(_FIELDS, before, after, strict=True):
                if new and new != old and resource not in (fixed.get(field) or {}):
                    resources = merged(resources, {field: {resource: _written(resource, new)}})
        fitted: Object = merged(
            pod, {"spec": {"containers": [{"name": container["name"], "resources": resources}]}}
        )
        return fitted

    def _fitted(
        self, pod: Object, resource: str, need: Need, request: int | None, limit: int | None, *, fixed: bool
    ) -> tuple[int | None, int | None]:
        """Returns the request and the limit. None leaves one to the API server."""
        most, default = self._rule("max", resource, min), self._rule("default", resource, min)
        ratio = min((each for _, each in self.rules("maxLimitRequestRatio", resource, _CORE)), default=None)
        free = self._free(pod, f"limits.{resource}")
        # A quota on disk does not ask every Pod for a limit, as those on CPU and memory do.
        asked_for = most or default or ratio or (free < math.inf and resource != DISK)
        if ratio:
            requestable = min(self._free(pod, name) for name in (resource, f"requests.{resource}"))
            free = min(free, (request if fixed and request else requestable) * ratio / _CORE)
        floor = max(request or 0, self._rule("min", resource, max) or 0)
        if limit is None and asked_for and not (default and max(need.enough, floor) <= default <= free):
            # Half of a quota's rest is left for a successor and for other models.
            kept = default if default and default <= free else 0
            limit = max(need.least, kept, floor, int(min(need.ideal, free / 2)))
        if limit and most:
            limit = max(min(limit, most), floor)
        if request is not None:
            request = max(floor, math.ceil((limit or default or 0) * _CORE / ratio) if ratio else 0)
        return request, limit

    def rules(self, field: str, resource: str, scale: int | None = None) -> Iterator[tuple[str, int]]:
        """Yields each LimitRange's name, with what it says in this field for a container or a Pod."""
        for each in self.ranges:
            for rule in each["spec"]["limits"]:
                value = rule.get(field, {}).get(resource)
                if found := quantity(value, scale=scale) if scale else amount(resource, value):
                    yield each["metadata"]["name"], found

    def _rule(self, field: str, resource: str, strictest: Callable[[Iterable[int]], int]) -> int | None:
        values = [value for _, value in self.rules(field, resource)]
        return strictest(values) if values else None

    def _free(self, pod: Object, name: str) -> float:
        return min((free for _, free in self.free(name, pod["spec"])), default=math.inf)

    def free(self, name: str, spec: Object) -> Iterator[tuple[str, int]]:
        """Yields each quota that counts `name` for a Pod with this spec, with what it has left."""
        resource = name.rpartition(".")[2]
        for quota in self.quotas:
            hard, used = quota["spec"].get("hard", {}), quota.get("status", {}).get("used", {})
            if name in hard and _counts(quota["spec"], spec):
                left = (amount(resource, hard[name]) or 0) - (amount(resource, used.get(name)) or 0)
                yield quota["metadata"]["name"], left


def _written(resource: str, value: int) -> str:
    if resource == CPU:
        return f"{value}m"
    return str(value) if value % _MiB else f"{value // _MiB}Mi"


def _counts(quota: Object, pod: Object) -> bool:
    """Whether a quota's scopes take in a Pod with this spec. Ours are never BestEffort."""
    facts = {"NotBestEffort": "", "Terminating" if "activeDeadlineSeconds" in pod else "NotTerminating": ""}
    facts |= {"PriorityClass": name} if (name := pod.get("priorityClassName")) else {}
    terms = quota.get("scopeSelector", {}).get("matchExpressions", [])
    return facts.keys() >= set(quota.get("scopes", [])) and all(
        Requirement(key=term["scopeName"], operator=term["operator"], values=term.get("values", [])).matches(
            facts
        )
        for term in terms
    )


async def _readable(client: Client, kind: Kind, namespace: str) -> Sequence[Object]:
    """Lists what the operator may. A limit that it cannot read still shows when a Pod is refused."""
    try:
        return await client.list_in(kind, [namespace], None)
    except ApiError as error:
        if error.status != 403:
            raise
        return []
