"""What a Node says about its GPUs: how many it offers, whether they can be reserved, and if it is drained."""

from collections.abc import Container

from hotseat_engine.contract import Problem
from hotseat_operator.health.devices import Census
from hotseat_operator.health.formats.lines import NOT_INSTALLED
from hotseat_operator.health.verdicts import node_remedy
from hotseat_operator.kube.objects.labels import label
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.cordon import RUNTIME_CLASS_MISSING

GPU_RESOURCE = "nvidia.com/gpu"
# Karpenter and the cluster autoscaler drain a node under these, and never cordon it.
_REMOVAL_TAINTS = ("karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler")
# The GPU Operator sets these to `paused-for-...` while it upgrades the driver or changes MIG.
_OPERAND_LABELS = ("nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.device-plugin")
_USE_DEVICE_PLUGIN = (
    "Hotseat reserves GPUs through NVIDIA's device plug-in, and cannot with the DRA driver alone. "
    "Install the GPU Operator with a ClusterPolicy, not a GPUCluster."
)


def gpu_count(node: Object) -> int:
    return int(node.get("status", {}).get("capacity", {}).get(GPU_RESOURCE, 0))


def has_gpus(node: Object) -> bool:
    return gpu_count(node) > 0 or label(node, "nvidia.com/gpu.present") == "true"


def is_being_removed(node: Object) -> bool:
    return any(taint["key"] in _REMOVAL_TAINTS for taint in node["spec"].get("taints", []))


def is_paused(node: Object) -> bool:
    return any("paused-for-" in label(node, name) for name in _OPERAND_LABELS)


def is_draining(node: Object) -> bool:
    """Whether the node takes no new Pods. Nothing else can get its GPUs, so replicas have time to move."""
    return bool(node["spec"].get("unschedulable")) or is_being_removed(node) or is_paused(node)


def why_divided(node: Object, census: Census | None) -> Problem | None:
    """Returns why one nvidia.com/gpu is not a whole GPU on the node. `census` comes from its agent."""
    name = node["metadata"]["name"]
    all_split = census is not None and census.split == census.listed > 0
    if all_split or "-MIG-" in label(node, "nvidia.com/gpu.product"):
        advice = (
            "Turn MIG off there (nvidia.com/mig.config=all-disabled), or leave it out of pool.nodeSelector."
        )
        return Problem(
            "MIGEnabled", f"the GPUs of node {name} are split by MIG, and are not reserved. {advice}"
        )
    multiplied = census is not None and gpu_count(node) >= 2 * census.listed > 0
    if multiplied or label(node, "nvidia.com/gpu.sharing-strategy") in ("time-slicing", "mps"):
        return Problem(
            "TimeSliced",
            f"node {name} offers each GPU several times, by time-slicing or MPS, so a reservation would keep "
            "nothing off it. Remove `sharing` from its device plug-in's config, or leave it out of "
            "pool.nodeSelector.",
        )
    return None


def no_device_plugin(node: Object) -> Problem:
    by_dra = ", since DRA allocates them" if label(node, "nvidia.com/gpu.deploy.dra-driver") else ""
    message = f"node {node['metadata']['name']} offers its GPUs as no {GPU_RESOURCE}{by_dra}"
    return Problem("NoDevicePlugin", f"{message}. {_USE_DEVICE_PLUGIN}")


def missing_class(runtime_class: str, classes: Container[str]) -> Problem | None:
    if not runtime_class or runtime_class in classes:
        return None
    advice = "Set gpu.injection=auto, or gpu.runtimeClassName to the class of NVIDIA's runtime."
    message = f"Pods that get a GPU are refused: there is no RuntimeClass {runtime_class}"
    return Problem(RUNTIME_CLASS_MISSING, f"{message}. {advice}")


def unreadable(node: Object, fault: str, namespace: str, runtime_class: str) -> Problem:
    """Returns what the node's agent says of nvidia-smi, with what to change."""
    advice = agent_advice(node, namespace, runtime_class) if fault == NOT_INSTALLED else node_remedy(fault)
    return Problem("GPUsUnreadable", f"{fault}. {advice}")


def platform_advice(node: Object) -> str | None:
    """Says what to change on a platform whose defaults give no GPU to a Pod that requests none."""
    if "Bottlerocket" in node.get("status", {}).get("nodeInfo", {}).get("osImage", ""):
        return (
            "Bottlerocket ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers. In the node's user "
            "data, set settings.nvidia-container-runtime.visible-devices-envvar-when-unprivileged = true."
        )
    opt_out = "gke-no-default-nvidia-gpu-device-plugin"
    if label(node, "cloud.google.com/gke-accelerator") and label(node, opt_out) != "true":
        return (
            "GKE's own device plug-in cannot give a Pod a GPU by its UUID. Make the node pool with the label "
            f"{opt_out}=true, and install NVIDIA's GPU Operator."
        )
    return None if gpu_count(node) else _USE_DEVICE_PLUGIN


def agent_advice(node: Object, namespace: str, runtime_class: str) -> str:
    """Says what to change when the agent's container has been given no GPU."""
    if runtime_class:
        general = (
            f"Check that the runtime class {runtime_class} is NVIDIA's, and that its toolkit has "
            "accept-nvidia-visible-devices-envvar-when-unprivileged on."
        )
    else:
        general = (
            f"With the GPU Operator's NRI plug-in, add {namespace} to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES "
            "in its toolkit.env, and restart daemonset/hotseat-agent. Otherwise set gpu.runtimeClassName to "
            "the class of NVIDIA's runtime."
        )
    return platform_advice(node) or general
