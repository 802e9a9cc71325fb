"""The ways in which a Pod that requests no GPU is given one by its UUID."""

from collections.abc import Collection, Mapping
from typing import get_args

from hotseat_operator.api.shared_gpu import Injection, InjectionMethod
from hotseat_operator.kube.objects.settings import GpuSettings
from hotseat_operator.kube.runtime.client import Object

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
# Base images for CUDA ask for all GPUs unless this says otherwise.
NO_GPU = {"env": [{"name": VARIABLE, "value": "void"}]}


def runtime_class(gpu: GpuSettings, classes: Mapping[str, Object], nodes: Collection[Object]) -> str:
    """Returns the class of every Pod that gets a GPU, or "". Under `auto`, a class must exist and work."""
    if gpu.injection != "auto":
        return "" if gpu.injection == "cdi" else gpu.runtime_class_name
    if gpu.runtime_class_name not in classes:
        return ""
    # k3s and RKE2 ship the class whether or not a node has its handler. Older runtimes list no handlers.
    handler = classes[gpu.runtime_class_name]["handler"]
    listed = (node.get("status", {}).get("runtimeHandlers") for node in nodes)
    lacking = all(handlers and all(each.get("name") != handler for each in handlers) for handlers in listed)
    return "" if nodes and lacking else gpu.runtime_class_name


def candidates(gpu: GpuSettings, class_name: str) -> list[Injection]:
    """Returns the ways that the chart's values allow, the preferred one first."""
    methods = get_args(InjectionMethod) if gpu.injection == "auto" else [gpu.injection]
    return [Injection(method=method, runtime_class_name=class_name) for method in methods]


def with_gpus(gpu: GpuSettings, injection: Injection | None, container: str, uuids: list[str]) -> Object:
    """Returns the part of a Pod that gives `container` just these GPUs, or none without an injection."""
    part: Object = {"metadata": {"annotations": {}}, "spec": {}}
    visible, qualified = "void", ",".join(f"{gpu.cdi.engine_kind}={uuid}" for uuid in uuids)
    match injection and injection.method:
        case "runtimeClass":
            visible = ",".join(uuids)
        case "runtimeClassCdi":
            visible = qualified
        case "cdi":
            part["metadata"]["annotations"][gpu.cdi.annotation_prefix + container] = qualified
    if injection and injection.runtime_class_name:
        part["spec"]["runtimeClassName"] = injection.runtime_class_name
    env = [
        {"name": VARIABLE, "value": visible},
        {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"},
    ]
    part["spec"]["containers"] = [{"name": container, "env": env}]
    return part
