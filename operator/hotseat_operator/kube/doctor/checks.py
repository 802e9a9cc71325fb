"""The checks of a cluster, in the order in which each depends on those before it."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from hotseat_operator.api.conditions import find, holds
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.api.views.checks import Check
from hotseat_operator.api.views.overview import GpuOverview
from hotseat_operator.kube.doctor.probes import Prober
from hotseat_operator.kube.gpu_access import nodes as gpu_nodes
from hotseat_operator.kube.gpu_access.injection import runtime_class
from hotseat_operator.kube.gpu_access.node_faults import POOL_FAULT
from hotseat_operator.kube.objects import heartbeats, labels
from hotseat_operator.kube.objects.pod_status import conditions_of, is_ready, trouble
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime import election
from hotseat_operator.kube.runtime.client import GPUS, LEASES, NODES, PODS, RUNTIME_CLASSES, Client, Object
from hotseat_operator.policy.cordon import POOL_HELD, has_reason

# Nodes of a pool are mostly alike, and each probe is a Pod.
_MOST_PROBED = 20


@dataclass(frozen=True)
class Survey:
    """The cluster's nodes and runtime classes, as one Hotseat's settings see them."""

    settings: Settings
    every_node: list[Object]
    classes: dict[str, Object]

    @classmethod
    async def take(cls, client: Client, settings: Settings) -> "Survey":
        nodes, classes = [(await client.list(kind))["items"] for kind in (NODES, RUNTIME_CLASSES)]
        return cls(settings, nodes, {_name(each): each for each in classes})

    @property
    def nodes(self) -> list[Object]:
        wanted = self.settings.pool.node_selector.items()
        return [node for node in self.every_node if wanted <= node["metadata"].get("labels", {}).items()]

    @property
    def usable(self) -> list[Object]:
        """The nodes that offer whole GPUs. With CPU devices, that is all of them."""
        if self.settings.pool.cpu_devices:
            return self.nodes
        return [
            node for node in self.nodes if gpu_nodes.gpu_count(node) and not gpu_nodes.why_divided(node, None)
        ]

    @property
    def runtime_class(self) -> str:
        return runtime_class(self.settings.gpu, self.classes, self.nodes)


async def check_before_install(client: Client, settings: Settings) -> list[Check]:
    survey = await Survey.take(client, settings)
    checks = [*_nodes(survey), _runtime_class(survey)]
    prober = Prober(client, settings, survey.runtime_class)
    for found in await asyncio.gather(*map(prober.reserve_and_probe, _to_probe(survey.usable))):
        checks += found
    return checks


async def check_installation(client: Client, settings: Settings) -> list[Check]:
    survey = await Survey.take(client, settings)
    gpus = list(map(SharedGPU.model_validate, (await client.list(GPUS))["items"]))
    on_gpus = not settings.pool.cpu_devices
    checks = [
        *_nodes(survey),
        *([_runtime_class(survey)] if on_gpus else []),
        await _leader(client, settings),
    ]
    if not survey.nodes and (held := next((gpu for gpu in gpus if has_reason(gpu, POOL_HELD)), None)):
        checks.append(Check.failed("hold", GpuOverview.of(held).message or POOL_HELD))
    checks += await _agents(client, survey)
    checks += [*(_reservations(survey, gpus) if on_gpus else []), _pool(gpus)]
    reserved = [gpu for gpu in gpus if gpu.status.reservation]
    uuids = {gpu.status.node: gpu.status.uuid for gpu in reserved if holds(gpu.status.conditions, "Healthy")}
    prober = Prober(client, settings, survey.runtime_class)
    probed = _to_probe([node for node in survey.nodes if _name(node) in uuids])
    for found in await asyncio.gather(*(prober.probe(node, uuids[_name(node)]) for node in probed)):
        checks += found
    if on_gpus and not probed:
        checks.append(
            Check.failed("probe", "no node in service has a healthy, reserved GPU. Mend what fails above.")
        )
    return checks


def _to_probe(nodes: list[Object]) -> list[Object]:
    return [node for node in nodes if is_ready(node) and not gpu_nodes.is_draining(node)][:_MOST_PROBED]


def _nodes(survey: Survey) -> Iterator[Check]:
    selector = labels.selector(survey.settings.pool.node_selector)
    if not survey.nodes:
        others = [node for node in survey.every_node if gpu_nodes.has_gpus(node)]
        advice = (
            "Install NVIDIA's GPU Operator with its device plug-in (DRA alone will not do), "
            "or set pool.cpuDevices."
        )
        if others:
            advice = (
                gpu_nodes.platform_advice(others[0])
                or f"Set it to labels that GPU node {_name(others[0])} has."
            )
        yield Check.failed("nodes", f"no node matches pool.nodeSelector ({selector}). {advice}")
        return
    if survey.settings.pool.cpu_devices:
        yield Check.ok("nodes", f"{len(survey.nodes)} match, and offer CPU devices")
        return
    with_gpus = list(filter(gpu_nodes.has_gpus, survey.nodes))
    for node in (node for node in with_gpus or survey.nodes[:1] if node not in survey.usable):
        problem = gpu_nodes.why_divided(node, None) or gpu_nodes.no_device_plugin(node)
        yield (Check.warning if survey.usable else Check.failed)("nodes", problem.message)
    if survey.usable:
        count = sum(map(gpu_nodes.gpu_count, survey.usable))
        yield Check.ok(
            "nodes", f"{len(survey.usable)} of {len(survey.nodes)} that match offer GPUs, {count} in all"
        )


def _runtime_class(survey: Survey) -> Check:
    name, chosen = survey.settings.gpu.runtime_class_name, survey.runtime_class
    if missing := gpu_nodes.missing_class(chosen, survey.classes):
        return Check.failed("runtime class", missing.message)
    if chosen:
        return Check.ok("runtime class", f"Pods that get a GPU use {chosen}")
    absent = f"no node has {name}" if name and survey.settings.gpu.injection == "auto" else "none is used"
    return Check.ok("runtime class", f"{absent}, so GPUs come from the NRI plug-in or the default runtime")


async def _leader(client: Client, settings: Settings) -> Check:
    if holder := await election.leader(client, settings.namespace):
        return Check.ok("leader", f"operator {holder} leads")
    return Check.failed("leader", "no operator leads. Read the logs of deployment/hotseat-operator.")


async def _agents(client: Client, survey: Survey) -> list[Check]:
    namespace = survey.settings.namespace
    pods = await client.list_in(PODS, [namespace], "app.kubernetes.io/component=agent")
    leases = await client.list_in(LEASES, [namespace], f"{labels.ROLE}={heartbeats.ROLE}")
    agents = {pod["spec"].get("nodeName"): pod for pod in pods}
    faults = {
        labels.annotation(each, labels.NODE): labels.annotation(each, labels.NODE_FAULT) for each in leases
    }
    checks = []
    for node in survey.usable:
        name = _name(node)
        if gpu_nodes.is_paused(node):
            checks.append(
                Check.warning("agent", f"it has left node {name} while its driver or MIG layout changes")
            )
        elif (agent := agents.get(name)) is None:
            advice = (
                "Read the Events of daemonset/hotseat-agent. Its namespace needs the label "
                "pod-security.kubernetes.io/enforce=privileged where that is enforced, and pool.tolerations "
                "must cover the node's taints."
            )
            checks.append(Check.failed("agent", f"none runs on node {name}. {advice}"))
        elif not is_ready(agent) or name not in faults:
            cause = (
                problem.message if (problem := trouble(agent)) else f"Read the logs of Pod {_name(agent)}."
            )
            checks.append(Check.failed("agent", f"the one on node {name} is not up. {cause}"))
        elif faults[name]:
            unreadable = gpu_nodes.unreadable(node, faults[name], namespace, survey.runtime_class)
            checks.append(
                Check.failed("agent", f"it cannot read the GPUs of node {name}: {unreadable.message}")
            )
    if not checks and survey.usable:
        checks.append(Check.ok("agent", "one runs on each node of the pool"))
    return checks


def _reservations(survey: Survey, gpus: list[SharedGPU]) -> Iterator[Check]:
    most, whole = survey.settings.pool.gpus_per_node, 0
    for node in survey.usable:
        name, fault = _name(node), find(conditions_of(node), POOL_FAULT)
        held = sum(gpu.status.node == name and bool(gpu.status.reservation) for gpu in gpus)
        wanted = gpu_nodes.gpu_count(node) if most is None else min(gpu_nodes.gpu_count(node), most)
        if fault and fault.holds:
            yield Check.failed("reservations", fault.message)
        elif held < wanted:
            advice = (
                "The others wait for their agent, or for the workloads that use them. "
                "To share the node, set pool.gpusPerNode."
            )
            yield Check.warning(
                "reservations", f"{held} of {wanted} GPUs on node {name} are reserved. {advice}"
            )
        else:
            whole += held
    if whole:
        yield Check.ok("reservations", f"{whole} GPUs are reserved")


def _pool(gpus: list[SharedGPU]) -> Check:
    known = [gpu.status for gpu in gpus if gpu.status.conditions]
    if count := sum(bool(each.reservation) or each.device_kind == "cpu" for each in known):
        return Check.ok("pool", f"it has {count} devices")
    advice = "Check the chart's pool values, and the logs of daemonset/hotseat-agent."
    return Check.failed("pool", f"the pool has no GPU. {advice}")


def _name(body: Object) -> str:
    return str(body["metadata"]["name"])
