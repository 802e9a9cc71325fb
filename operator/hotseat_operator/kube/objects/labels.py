"""The labels and annotations on what the operator makes."""

from hotseat_operator.api.fields import GROUP
from hotseat_operator.api.shared_gpu import NODE_LABEL, label_value
from hotseat_operator.kube.runtime.client import Object

# The name under which the API server files the fields that the operator applies.
FIELD_MANAGER = "hotseat-operator"
# Every object has a role. A Pod's is engine, sizing, reservation, probe, agent or gateway, and a Lease's is
# ledger, agent or wakes. A model's other objects have the role model.
ROLE = f"{GROUP}/role"
NODE_ROLES = ("reservation", "probe", "agent")
GATEWAY = "gateway"
MODEL = f"{GROUP}/model"
MODEL_UID = f"{GROUP}/model-uid"
# These are cut to 63 characters as labels, and are whole as annotations. The label has only the first GPU.
GPU = f"{GROUP}/gpu"
NODE = NODE_LABEL
# An EndpointSlice of ours has the group's name in the first. The second is followed by each gateway in it.
SLICE_MANAGER = "endpointslice.kubernetes.io/managed-by"
GATEWAY_PREFIX = f"gateway.{GROUP}/"

# A hash of the part of its model's spec that a Pod was made from, and one of the chart's part.
INPUTS = f"{GROUP}/inputs"
RELEASE = f"{GROUP}/release"
DEVICE = f"{GROUP}/device"
# The method by which an engine is given its GPUs.
INJECTION = f"{GROUP}/injection"
# An engine's `Bounds`, as JSON.
BOUNDS = f"{GROUP}/bounds"
# The claims that an engine mounts for adapters, with spaces between.
ADAPTER_CLAIMS = f"{GROUP}/adapter-claims"
LEDGER = f"{GROUP}/ledger"
# An agent's Lease says in this why it cannot read its node's GPUs.
NODE_FAULT = f"{GROUP}/node-fault"
# It also says how many GPUs nvidia-smi lists there, and how many of those MIG splits.
LISTED_GPUS = f"{GROUP}/listed-gpus"
SPLIT_GPUS = f"{GROUP}/split-gpus"
# The name and role of a Lease. While it exists, the operator starts no engine.
UNINSTALLING = "uninstalling"
# That Lease gets this annotation once all engines have ended.
ENGINES_ENDED = f"{GROUP}/engines-ended"


def label(body: Object, name: str) -> str:
    return str(body["metadata"].get("labels", {}).get(name, ""))


def annotation(body: Object, name: str) -> str:
    return str(body["metadata"].get("annotations", {}).get(name, ""))


def selector(wanted: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in wanted.items())


def on_node(node: str, role: str, name: str, owner: Object) -> Object:
    """Returns the metadata of a Pod that belongs to a node, and to no model."""
    return {
        "name": name[:253].rstrip("-."),
        "labels": {ROLE: role, NODE: label_value(node)},
        "annotations": {NODE: node},
        "ownerReferences": [owner],
    }


def gpus(pod: Object) -> list[str]:
    """Returns the GPUs of an engine Pod, in the order of its ranks."""
    return annotation(pod, GPU).split(",")


def model_uid(part: Object) -> str:
    """Returns the UID of the model whose Pod, Service or other part this is."""
    return label(part, MODEL_UID)


def model_key(part: Object) -> str:
    return f"{part['metadata']['namespace']}/{annotation(part, MODEL)}"
