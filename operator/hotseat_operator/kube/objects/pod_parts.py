"""What all of the operator's Pods share: their restrictions, their node, and what may evict them."""

from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime.client import Object, quantity

RESTRICTED_POD = {
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
}
RESTRICTED_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
# Karpenter does not see that `matchFields` ties a Pod to its node, and our pending Pods bring no node back.
KEEPS_ITS_NODE = {"karpenter.sh/do-not-disrupt": "true", _SAFE_TO_EVICT: "false"}
# Without this, an emptyDir or the lack of a controller would keep the cluster autoscaler off the node.
MAY_BE_EVICTED = {_SAFE_TO_EVICT: "true"}
# These labels are for a Pod that uses no network.
NO_SIDECAR = {"sidecar.istio.io/inject": "false"}


def on_nodes(nodes: list[str]) -> Object:
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]} for node in nodes
    ]
    return {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }
    }


def nodes_of(pod: Object) -> list[str]:
    """Returns the nodes that `on_nodes` has named for a Pod."""
    affinity = pod.get("spec", {}).get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])
    return [node for term in terms for field in term.get("matchFields", []) for node in field["values"]]


def memory_request(pod: Object) -> int:
    """Returns the memory that the scheduler sets aside for a Pod."""

    def of(part: Object) -> int:
        return quantity(part.get("resources", {}).get("requests", {}).get("memory")) or 0

    spec, sidecars, peak = pod["spec"], 0, 0
    for container in spec.get("initContainers", []):
        peak = max(peak, sidecars + of(container))
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
    peak = max(peak, sidecars + sum(map(of, spec.get("containers", []))))
    return (of(spec) or peak) + (quantity(spec.get("overhead", {}).get("memory")) or 0)


def shell_container(settings: Settings, name: str, script: str) -> Object:
    return {
        "name": name,
        "image": settings.images.operator,
        "imagePullPolicy": settings.images.pull_policy,
        "command": ["sh", "-c", script],
        "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}},
        "securityContext": RESTRICTED_CONTAINER,
    }


def shell_pod_spec(settings: Settings, node: str, runtime_class: str) -> Object:
    """Returns the spec of a Pod that runs `shell_container`s on one node of the pool."""
    spec = {
        "tolerations": settings.pool.tolerations,
        "imagePullSecrets": settings.images.pull_secrets,
        "terminationGracePeriodSeconds": 5,
    }
    return (
        RESTRICTED_POD
        | spec
        | on_nodes([node])
        | ({"runtimeClassName": runtime_class} if runtime_class else {})
    )
