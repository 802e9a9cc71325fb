"""A short Pod that asks for one GPU by UUID, with a container for each way, and what it finds."""

import functools
from dataclasses import dataclass

from hotseat_engine.contract import Problem
from hotseat_operator.api.pod_template import merged
from hotseat_operator.api.shared_gpu import Injection
from hotseat_operator.kube.gpu_access.injection import VARIABLE, with_gpus
from hotseat_operator.kube.gpu_access.nodes import platform_advice
from hotseat_operator.kube.gpu_access.reservation import uuids_in
from hotseat_operator.kube.objects.pod_parts import (
    MAY_BE_EVICTED,
    NO_SIDECAR,
    shell_container,
    shell_pod_spec,
)
from hotseat_operator.kube.objects.pod_status import has_finished, termination, waiting_trouble
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.client import Object

DEADLINE_SECONDS = 90
# The name of the container that asks for every GPU, as the agent does.
ALL = "all"
_SCRIPT = "nvidia-smi --query-gpu=uuid,driver_version --format=csv,noheader >/dev/termination-log 2>&1"


@dataclass(frozen=True)
class Finding:
    """The first way that gave exactly the GPU, and the version of the driver that came with it."""

    injection: Injection
    driver: str


def probe_pod(settings: Settings, node: str, uuid: str, ways: list[Injection]) -> Object:
    """Returns the Pod, without a name. All the ways must have the same runtime class."""
    spec = shell_pod_spec(settings, node, "") | {
        "containers": [shell_container(settings, _container(way), _SCRIPT) for way in ways],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": DEADLINE_SECONDS,
    }
    metadata = {"namespace": settings.namespace, "labels": NO_SIDECAR, "annotations": MAY_BE_EVICTED}
    parts = [with_gpus(settings.gpu, way, _container(way), [uuid]) for way in ways]
    pod: Object = functools.reduce(merged, parts, {"metadata": metadata, "spec": spec})
    return pod


def asking_for_all(settings: Settings) -> Object:
    """Returns one more container for a probe Pod, which asks for every GPU."""
    container = shell_container(settings, ALL, _SCRIPT) | {"env": [{"name": VARIABLE, "value": "all"}]}
    annotations = {settings.gpu.cdi.annotation_prefix + ALL: f"{settings.gpu.cdi.kind}=all"}
    return {"metadata": {"annotations": annotations}, "spec": {"containers": [container]}}


def read_probe(pod: Object, node: Object, uuid: str, ways: list[Injection]) -> Finding | Problem | None:
    """Returns the way that works, or why none does, or None until that can be told."""
    failures = []
    for way in ways:
        if (said := output_of(pod, _container(way))) is None:
            return None
        if (found := uuids_in(said)) == [uuid]:
            return Finding(way, said.rpartition(",")[2].strip())
        failures.append(
            f"{way.method}: {f'it got {len(found)} GPUs, not that one' if found else _gist(said)}"
        )
    if len(ways) == 1:
        general = "Set gpu.injection=auto, which tries each way."
    else:
        general = (
            "Check gpu.runtimeClassName and gpu.cdi, and that NVIDIA's container toolkit runs there with "
            "accept-nvidia-visible-devices-envvar-when-unprivileged on."
        )
    what = f"a Pod on node {node['metadata']['name']} could not get {uuid} ({'; '.join(failures)})"
    return Problem("InjectionFailed", f"{what}. {platform_advice(node) or general}")


def output_of(pod: Object, container: str) -> str | None:
    """Returns what the container printed, or why it did not run, or None while it still may."""
    if ended := termination(pod, container):
        return str(ended.get("message") or ended.get("reason", ""))
    if has_finished(pod):
        return str(pod["status"].get("message", "its Pod ended before it ran"))
    trouble = waiting_trouble(pod, container)
    return trouble.message if trouble else None


def _container(way: Injection) -> str:
    return way.method.lower()


def _gist(said: str) -> str:
    """A runtime's error ends with its cause, after the names of all that it passed through."""
    if "nvidia-smi: not found" in said:
        return "no GPU was injected"
    return " ".join(said.split()).removesuffix(": unknown")[-160:]
