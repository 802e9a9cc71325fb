"""What a `podTemplate` may not set: what the operator owns, and every way to another GPU."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from hotseat_engine.contract import DIGEST_VARIABLE
from hotseat_operator.api.fields import GROUP

_OURS = "the operator sets that"
_BY_SELECTOR = "choose with spec.gpu.selector"
_A_GPU = "it could reach a GPU other than the one that the Pod is given"
_POD_FIELDS = {
    "nodeName": _BY_SELECTOR,
    "restartPolicy": _OURS,
    "runtimeClassName": _OURS,
    "activeDeadlineSeconds": _OURS,
    "terminationGracePeriodSeconds": "set spec.drainTimeout",
    "resourceClaims": _A_GPU,
    "hostPID": _A_GPU,
    "hostNetwork": "engines on one node would share their ports",
}
_ENGINE_FIELDS = {"command": _OURS, "args": "use spec.args"}
_DEVICE_ANNOTATION = re.compile(r"(cdi\.k8s\.io|nri\.io|noderesource\.dev)/")
_DEVICE_VARIABLE = re.compile(r"(NVIDIA|CUDA)_VISIBLE_DEVICES|NVIDIA_MIG_\w+")
# These paths hold device nodes or the container runtime's socket. A mount in the folder named below them asks
# NVIDIA's runtime for a GPU.
_DEVICE_PATH = re.compile(r"/(var)?|/(dev|proc|sys|run|var/run)(/.*)?")
_DEVICE_MOUNT = "nvidia-container-devices"


def forbidden_fields(template: dict[str, Any], cdi_prefix: str) -> Iterator[str]:
    """Yields a message for each forbidden field. The template's shape must have been checked first."""
    for path, why in _in_pod(template, cdi_prefix):
        yield f"spec.podTemplate.{path} may not be set: {why}"


def _in_pod(template: dict[str, Any], cdi_prefix: str) -> Iterator[tuple[str, str]]:
    metadata, spec = template.get("metadata") or {}, template.get("spec") or {}
    for field, value in metadata.items():
        if value is not None and field not in ("labels", "annotations"):
            yield f"metadata.{field}", _OURS
        for key in map(str, value if isinstance(value, dict) else ()):
            if key.startswith(f"{GROUP}/"):
                yield f"metadata.{field}[{key}]", _OURS
            elif field == "annotations" and (
                _DEVICE_ANNOTATION.search(key) or (cdi_prefix and key.startswith(cdi_prefix))
            ):
                yield f"metadata.{field}[{key}]", _A_GPU
    yield from ((f"spec.{field}", why) for field, why in _POD_FIELDS.items() if spec.get(field))
    if ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution"
    ):
        yield "spec.affinity.nodeAffinity", _BY_SELECTOR
    for volume in spec.get("volumes") or []:
        path = (volume.get("hostPath") or {}).get("path")
        if path and _DEVICE_PATH.fullmatch(posixpath.normpath("/" + str(path).lstrip("/"))):
            yield f"spec.volumes[{volume.get('name')}].hostPath", _A_GPU
    for field in ("initContainers", "containers"):
        for container in spec.get(field) or []:
            for path, why in _in_container(container):
                yield f"spec.{field}[{container.get('name')}].{path}", why


def _in_container(container: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if container.get("name") == "engine":
        yield from ((field, why) for field, why in _ENGINE_FIELDS.items() if container.get(field))
    for name in (str(variable.get("name")) for variable in container.get("env") or []):
        if name == DIGEST_VARIABLE or _DEVICE_VARIABLE.fullmatch(name):
            yield f"env[{name}]", _OURS
    resources, security = container.get("resources") or {}, container.get("securityContext") or {}
    for field in ("limits", "requests"):
        for name in map(str, resources.get(field) or ()):
            if name.startswith("nvidia.com/"):
                yield f"resources.{field}[{name}]", "set spec.gpu.count"
    if resources.get("claims"):
        yield "resources.claims", _A_GPU
    if security.get("privileged"):
        yield "securityContext.privileged", _A_GPU
    if re.search(
        "ALL|SYS_ADMIN|SYS_RAWIO|SYS_MODULE|MKNOD",
        str((security.get("capabilities") or {}).get("add")).upper(),
    ):
        yield "securityContext.capabilities.add", _A_GPU
    for mount in container.get("volumeMounts") or []:
        if _DEVICE_MOUNT in str(mount.get("mountPath")):
            yield f"volumeMounts[{mount['mountPath']}]", _A_GPU
