"""Reconciles a ModelDeployment: expose it, size it, replace and retire its Pods, and write one status."""

import time

import msgspec

from hotseat_engine.contract import ModelSize, Problem, Sizing
from hotseat_operator.api.conditions import find
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus, Status
from hotseat_operator.kube import builders, events, labels
from hotseat_operator.kube.client import MODELS, PODS, SERVICES, ApiError, Object
from hotseat_operator.kube.cluster import Cluster
from hotseat_operator.kube.mirror import key_of
from hotseat_operator.kube.pod_state import base_url, has_finished, is_leaving, is_ready, termination, trouble
from hotseat_operator.policy.placement import eligible, place
from hotseat_operator.policy.sizing import retry_delay, sizing_from
from hotseat_operator.policy.summary import SIZING, UNDER_WAY, ReplicaFacts, summarize

# What is stuck may be waiting for something that no watch of ours sees, such as a quota or a claim.
_STUCK_SECONDS = 10.0
_SETTLED_SECONDS = 300.0
_SIZING_NODES = 50
_REFUSED = (400, 403, 422)


async def reconcile_model(cluster: Cluster, key: str) -> float | None:
    model = cluster.models.get(key)
    return await _Reconcile(cluster, model).run() if model else None


class _Reconcile:
    def __init__(self, cluster: Cluster, model: ModelDeployment) -> None:
        self._cluster = cluster
        self._client = cluster.client
        self._model = model
        self._body = cluster.model_objects.objects[model.key]
        self._inputs = builders.engine_inputs(model, cluster.settings)
        sizing = model.status.sizing
        self._sizing = (
            sizing if sizing and sizing.inputs == builders.sizing_inputs(model, cluster.settings) else None
        )

    async def run(self) -> float:
        unexposed = await self._expose()
        await self._retire()
        unplaced = await self._fill()
        await self._write_status(unplaced, unexposed)
        await self._clear_sizing_pods()
        return _STUCK_SECONDS if unplaced or unexposed else _SETTLED_SECONDS

    async def _expose(self) -> Problem | None:
        wanted, services = builders.service(self._model), self._cluster.services
        name = self._model.service_name
        for other in services.group(self._model.metadata.uid or ""):
            if (
                other["metadata"]["name"] != name
                and other["metadata"]["namespace"] == self._model.metadata.namespace
            ):
                await self._client.delete(SERVICES, other)
        existing = services.objects.get(key_of(wanted))
        try:
            existing = existing or await self._client.get(SERVICES, self._model.metadata.namespace, name)
            if existing is None:
                services.put(await self._client.create(SERVICES, wanted))
            elif labels.label(existing, labels.MODEL_UID) != self._model.metadata.uid:
                message = f"Service {name} belongs to something else. Delete it, or set spec.serviceName."
                return Problem("ServiceNameTaken", message)
            elif _routing(existing) != _routing(wanted):
                stale = dict.fromkeys(existing["spec"].get("selector", {}))
                spec = wanted["spec"] | {"selector": stale | wanted["spec"]["selector"]}
                services.put(
                    await self._client.merge(SERVICES, {"metadata": wanted["metadata"], "spec": spec})
                )
        except ApiError as error:
            return _refused("Service", error)
        return None

    async def _retire(self) -> None:
        """An outdated Pod serves on until a current one can take its place."""
        wanted = self._model.spec.replicas
        for pod in self._staying():
            if has_finished(pod):
                await self._delete(
                    pod, f"it has ended: {pod['status'].get('message', pod['status']['phase'])}"
                )
            elif not self._cluster.pooled(gpu := labels.annotation(pod, labels.GPU)):
                await self._delete(pod, f"GPU {gpu} has left the pool")
        facts = sorted(
            ((self._facts(pod), pod) for pod in self._staying()), key=lambda pair: not pair[0].ready
        )
        current = [(each, pod) for each, pod in facts if each.current]
        outdated = [(each, pod) for each, pod in facts if not each.current]
        for _, pod in current[wanted:]:
            await self._delete(pod, f"only {wanted} replicas are wanted")
        stand_ins = max(wanted - sum(each.ready for each, _ in current), 0)
        for position, (each, pod) in enumerate(outdated):
            if not self._cluster.in_service(each.gpu) and (not each.ready or not self._fits_elsewhere()):
                await self._delete(pod, f"GPU {each.gpu} is out of service")
            # Two that never give way may have no room side by side.
            elif (
                position >= stand_ins
                or not each.ready
                or (self._model.spec.sharing.always_awake and self._size())
            ):
                await self._delete(pod, "it is outdated")

    async def _fill(self) -> Problem | None:
        """Starts the replicas that are missing, or says why not."""
        model, cluster = self._model, self._cluster
        while sum(map(self._is_current, self._staying())) < model.spec.replicas:
            size = self._size() or await self._run_sizing()
            if isinstance(size, Problem):
                return size
            # One at a time, so that each placement sees those before it.
            async with cluster.placing:
                placement = place(model, size, cluster.sites(besides=self._outdated()))
                if isinstance(placement, Problem):
                    return placement
                pod = builders.engine_pod(
                    model, cluster.settings, size, placement, cluster.gpus[placement.gpu]
                )
                created = await self._create(pod)
            if isinstance(created, Problem):
                return created
            message = f"Pod {created['metadata']['name']} goes to GPU {placement.gpu}"
            length, own = placement.footprint.max_model_len, size.cpu.max_model_len
            lowered = f", with maxModelLen lowered from {own} to {length} to fit" if length < own else ""
            await events.record(self._client, self._body, "Placed", message + lowered)
        return None

    async def _run_sizing(self) -> ModelSize | Problem:
        model, cluster = self._model, self._cluster
        sites = eligible(model, cluster.sites(besides=[]))
        if isinstance(sites, Problem):
            return sites
        pod = next(filter(self._is_unread, cluster.pods_of(model, "sizing")), None)
        if pod and has_finished(pod):
            self._take_sizing(pod)
            return self._size() or self._sizing_problem()
        if pod is None and (self._sizing is None or (self._sizing.retry_at or 0) <= time.time()):
            nodes = sorted({cluster.gpus[site.name].status.node for site in sites})[:_SIZING_NODES]
            created = await self._create(builders.sizing_pod(model, cluster.settings, nodes))
            return created if isinstance(created, Problem) else self._sizing_problem()
        return (pod and trouble(pod)) or self._sizing_problem()

    def _take_sizing(self, pod: Object) -> None:
        ended = termination(pod, builders.CONTAINER) or {}
        said = ended.get("message", "")
        result = sizing_from(
            said, said or pod["status"].get("message") or ended.get("reason", ""), ended.get("exitCode", 1)
        )
        failures = (self._sizing.failures if self._sizing else 0) + 1 if result.problem else 0
        self._sizing = SizingStatus(
            inputs=labels.annotation(pod, labels.INPUTS),
            pod=pod["metadata"]["name"],
            result=msgspec.to_builtins(result),
            failures=failures,
            retry_at=int(time.time()) + retry_delay(result.problem, failures) if result.problem else None,
        )

    async def _clear_sizing_pods(self) -> None:
        """After the status is written, since that is where their results are kept."""
        for pod in self._cluster.pods_of(self._model, "sizing"):
            if not is_leaving(pod) and (
                not self._is_unread(pod) or self._size() or not self._model.spec.replicas
            ):
                await self._client.delete(PODS, pod)

    async def _write_status(self, unplaced: Problem | None, unexposed: Problem | None) -> None:
        model, size = self._model, self._size()
        facts = [self._facts(pod) for pod in self._staying()]
        more = {
            "url": None if unexposed else f"http://{model.service_name}.{model.metadata.namespace}.svc/v1",
            "resolved_revision": size.revision if size else None,
            "selector": ",".join(
                f"{name}={value}" for name, value in builders.engine_selector(model).items()
            ),
            "sizing": self._sizing,
        }
        status = summarize(model, facts, unplaced=unplaced, unexposed=unexposed).model_copy(update=more)
        if _gist(status) != _gist(model.status):
            self._cluster.model_objects.put(await self._client.set_status(MODELS, self._body, status.dump()))
            await self._announce(status)

    async def _announce(self, status: Status) -> None:
        told = set()
        for condition in status.conditions:
            before = find(self._model.status.conditions, condition.type)
            good = condition.reason in {"Ready", "ScaledToZero"}
            quiet = condition.reason in {*UNDER_WAY, "Scheduled", "Complete", "AsExpected"}
            if (
                not quiet
                and condition.reason not in told
                and (before is None or before.reason != condition.reason)
            ):
                told.add(condition.reason)
                await events.record(
                    self._client, self._body, condition.reason, condition.message, warning=not good
                )

    def _staying(self) -> list[Object]:
        return [pod for pod in self._cluster.pods_of(self._model, "engine") if not is_leaving(pod)]

    def _outdated(self) -> list[Object]:
        return [pod for pod in self._staying() if not self._is_current(pod)]

    def _is_current(self, pod: Object) -> bool:
        gpu = self._cluster.in_service(labels.annotation(pod, labels.GPU))
        return (
            gpu is not None
            and self._model.spec.gpu.selector.matches(gpu.metadata.labels)
            and labels.annotation(pod, labels.DEVICE) == builders.device_flag(gpu)
            and labels.annotation(pod, labels.INPUTS) == self._inputs
        )

    def _is_unread(self, sizing_pod: Object) -> bool:
        inputs = builders.sizing_inputs(self._model, self._cluster.settings)
        read = self._sizing is not None and self._sizing.pod == sizing_pod["metadata"]["name"]
        return (
            labels.annotation(sizing_pod, labels.INPUTS) == inputs and not read and not is_leaving(sizing_pod)
        )

    def _fits_elsewhere(self) -> bool:
        size = self._size()
        return size is not None and not isinstance(
            place(self._model, size, self._cluster.sites(besides=self._staying())), Problem
        )

    def _size(self) -> ModelSize | None:
        return msgspec.convert(self._sizing.result, Sizing).size if self._sizing else None

    def _sizing_problem(self) -> Problem:
        """While a failed sizing is tried again, its cause stays in view."""
        return (self._sizing and msgspec.convert(self._sizing.result, Sizing).problem) or SIZING

    def _facts(self, pod: Object) -> ReplicaFacts:
        fleet, gpu = self._cluster.fleet, labels.annotation(pod, labels.GPU)
        return ReplicaFacts(
            name=pod["metadata"]["name"],
            gpu=gpu,
            url=base_url(pod, builders.HTTP_PORT) if is_ready(pod) else None,
            report=fleet.report(key_of(pod)),
            grant=fleet.grant(gpu, key_of(pod)),
            current=self._is_current(pod),
            trouble=trouble(pod),
        )

    async def _create(self, pod: Object) -> Object | Problem:
        try:
            created = await self._client.create(PODS, pod)
        except ApiError as error:
            return _refused("Pod", error)
        self._cluster.pods.put(created)
        return created

    async def _delete(self, pod: Object, why: str) -> None:
        leaving = await self._client.delete(PODS, pod)
        if leaving and is_leaving(leaving):
            self._cluster.pods.put(leaving)
        else:
            self._cluster.pods.remove(pod)
        await events.record(
            self._client, self._body, "Retired", f"Pod {pod['metadata']['name']} leaves: {why}"
        )


def _refused(what: str, error: ApiError) -> Problem:
    if error.status not in _REFUSED:
        raise error
    return Problem(f"{what}Refused", f"the API server refused the model's {what}: {error}"[:1000])


def _routing(service: Object) -> object:
    return service["spec"].get("selector"), [
        (port["port"], port["targetPort"]) for port in service["spec"].get("ports", [])
    ]


def _gist(status: Status) -> Object:
    """A status less what changes with every request, and is not worth a write by itself."""
    gist = status.dump()
    for replica in gist["replicas"]:
        replica["requests"] = bool(replica["requests"])
    return gist
