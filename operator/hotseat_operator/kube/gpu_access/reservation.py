"""The Pod that holds one GPU for the pool, and says which one it got."""

import re

from hotseat_operator.api.pod_template import merged
from hotseat_operator.api.shared_gpu import SharedGPU
from hotseat_operator.kube.gpu_access.nodes import GPU_RESOURCE
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.pod_parts import shell_container, shell_pod_spec
from hotseat_operator.kube.objects.pod_status import has_finished, is_leaving, termination
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.client import Object

_ASK = "ask"


def reservation_spec(settings: Settings, node: str, runtime_class: str) -> Object:
    """The init container learns which GPU it got, and kubelet hands that one on to the main container."""

    def container(name: str, script: str) -> Object:
        limits = {"resources": {"limits": {GPU_RESOURCE: "1"}}}
        return dict(merged(shell_container(settings, name, script), limits))

    ask = "nvidia-smi --query-gpu=uuid --format=csv,noheader >/dev/termination-log 2>&1"
    return shell_pod_spec(settings, node, runtime_class) | {
        "initContainers": [container(_ASK, ask)],
        "containers": [container("hold", "trap exit TERM; sleep infinity & wait")],
    }


def reserved_uuid(pod: Object) -> str | None:
    """Returns the GPU that a reservation holds. One that sees several has not been given any of them."""
    asked = termination(pod, _ASK)
    if asked is None or is_leaving(pod) or has_finished(pod):
        return None
    uuids = uuids_in(asked.get("message", ""))
    return uuids[0] if len(uuids) == 1 else None


def reservation_of(state: ClusterState, gpu: SharedGPU) -> str | None:
    """Returns the name of the Pod that holds this GPU for the pool."""
    reservations = state.pods_on(gpu.status.node, "reservation")
    holding = (pod for pod in reservations if reserved_uuid(pod) == gpu.status.uuid)
    return next((pod["metadata"]["name"] for pod in holding), None)


def uuids_in(output: str) -> list[str]:
    """Returns the UUIDs that begin a line of nvidia-smi's answer. An error may name one within a line."""
    return re.findall(r"^GPU-[0-9a-fA-F-]+", output, re.MULTILINE)
