"""Builds a model's Pods and Service. It does no I/O, but draws each Pod's name at random."""

import functools
import math
import secrets
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from hotseat_engine.contract import DIGEST_VARIABLE, ModelSize, token_digest
from hotseat_operator.api.engine_flags import (
    ADAPTER_MOUNTS,
    CLAIM_MOUNT,
    adapter_claims,
    claim_of,
    runner_flags,
    serve_flags,
    serve_variables,
    size_flags,
)
from hotseat_operator.api.fields import seconds
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.pod_template import merged
from hotseat_operator.api.shared_gpu import Injection, SharedGPU, label_value
from hotseat_operator.health.devices import engine_device
from hotseat_operator.kube.gpu_access.injection import NO_GPU, with_gpus
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.pod_parts import (
    KEEPS_ITS_NODE,
    MAY_BE_EVICTED,
    RESTRICTED_CONTAINER,
    RESTRICTED_POD,
    on_nodes,
)
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods.control_key import control_token
from hotseat_operator.kube.pods.memory import given_resources
from hotseat_operator.kube.pods.records import CONTROL_PORT, HTTP_PORT
from hotseat_operator.kube.pods.resources import DISK
from hotseat_operator.kube.pods.storage import CACHE_CLAIM, disk_needed, uses_cache
from hotseat_operator.kube.runtime.client import MODELS, Object
from hotseat_operator.policy.lifecycle.inputs import engine_inputs, sizing_inputs
from hotseat_operator.policy.placement.choice import Bounds, Placement
from hotseat_shared.logs import FORMAT_VARIABLE
from hotseat_shared.tracing import ENDPOINT_VARIABLE

CONTAINER = "engine"
_STATE_DIR = Path("/state")
_CACHE_MOUNT = "/cache"
_CACHE_SIZE_VARIABLE = "HOTSEAT_MODEL_CACHE_SIZE"
# A retiring Pod takes requests for this long yet, until Services and gateways have heard of it.
_LINGER_SECONDS = 3
_SIZING_SECONDS = 600
_MiB = 2**20


def _device_flag(gpu: SharedGPU) -> str:
    return engine_device(gpu.status.device_kind, gpu.status.uuid, gpu.status.capacity_bytes)


def sizing_pod(
    model: ModelDeployment,
    settings: Settings,
    release: str,
    nodes: list[str],
    commit: str | None,
    cache_size: int | None = None,
) -> Object:
    pinned = model.spec.model_copy(update={"revision": commit or model.spec.revision})
    args = [*size_flags(pinned), *runner_flags(model), "--output=/dev/termination-log"]
    spec = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _SIZING_SECONDS,
        "terminationGracePeriodSeconds": 1,
    }
    env = [{"name": _CACHE_SIZE_VARIABLE, "value": str(cache_size)}] if cache_size else []
    own = {
        "metadata": {
            "annotations": {
                labels.INPUTS: sizing_inputs(model),
                labels.RELEASE: release,
                labels.NODE: ",".join(nodes),
            }
        },
        "spec": spec | on_nodes(nodes) | {"containers": [{"name": CONTAINER, "args": args, "env": env}]},
    }
    pod = _pod(
        model,
        settings,
        "sizing",
        _pod_name(model, "size-"),
        {},
        [own, with_gpus(settings.gpu, None, CONTAINER, [])],
    )
    # The template's other containers would keep it from ever ending.
    del pod["spec"]["containers"][1:]
    # The template's resources are the engine's, and a quota may not have them twice.
    pod["spec"].pop("resources", None)
    pod["spec"]["containers"][0]["resources"] = settings.engine.sizing_resources
    return pod


def engine_pod(
    model: ModelDeployment,
    settings: Settings,
    release: str,
    control_key: bytes,
    size: ModelSize,
    placement: Placement,
    gpus: list[SharedGPU],
    injection: Injection | None,
    *,
    displaces: bool = False,
    cache_size: int | None = None,
) -> Object:
    """Returns the Pod of one replica. `injection` is None for CPU devices.

    With a `cache_size`, the engine trims the model cache to that.
    """
    name, gpu, devices = _pod_name(model), gpus[0], list(map(_device_flag, gpus))
    token = control_token(control_key, f"{model.metadata.namespace}/{name}")
    args = serve_flags(
        model,
        size,
        device=devices[0],
        other_devices=devices[1:],
        max_model_len=placement.footprint.max_model_len,
        host_kv=placement.footprint.host_kv,
        host="",
        port=HTTP_PORT,
        control_port=CONTROL_PORT,
        state_dir=_STATE_DIR,
    )
    bounds = Bounds.of(model.spec, placement, gpu.status.device_kind, displaces=displaces)
    resources = given_resources(model, CONTAINER, settings.engine.resources)
    if resources["requests"].get("memory") is not None:
        # The pool lies within the user's request, so it takes nothing from others.
        bounds = msgspec.structs.replace(bounds, host_memory=bounds.host_needs, fixed_request=True)
    probe = {"httpGet": {"path": "/livez", "port": "http"}, "timeoutSeconds": 5}
    requests = {
        "memory": bounds.host_memory,
        DISK: disk_needed(model, settings, size, gpu.status.device_kind),
    }
    # Kubernetes takes a limit in the template for the request, and would refuse a request above it.
    if DISK in resources["limits"]:
        del requests[DISK]
    estimates = {name: f"{math.ceil(each / _MiB)}Mi" for name, each in requests.items() if each}
    defaults = {
        "resources": merged(
            {"requests": estimates}, {field: part for field, part in resources.items() if part}
        ),
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 600},
        "readinessProbe": probe | {"periodSeconds": 1, "failureThreshold": 10},
        # A front that has frozen cannot drain, so it gets no time to.
        "livenessProbe": probe
        | {"periodSeconds": 5, "failureThreshold": 6, "terminationGracePeriodSeconds": 1},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_LINGER_SECONDS)]}}},
    }
    variables = {DIGEST_VARIABLE: token_digest(token)} | serve_variables(size, placement.text_only)
    variables |= {_CACHE_SIZE_VARIABLE: str(cache_size)} if cache_size else {}
    container = {
        "name": CONTAINER,
        "args": args,
        "env": [{"name": variable, "value": value} for variable, value in variables.items()],
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "control", "containerPort": CONTROL_PORT},
        ],
    }
    grace = math.ceil(seconds(model.spec.drain_timeout)) + _LINGER_SECONDS + 5
    own = {
        "metadata": {
            "labels": {labels.GPU: label_value(gpu.metadata.name), labels.NODE: label_value(gpu.status.node)},
            "annotations": {
                labels.INPUTS: engine_inputs(model),
                labels.RELEASE: release,
                labels.GPU: ",".join(placement.gpus),
                labels.DEVICE: ",".join(devices),
                labels.INJECTION: injection.method if injection else None,
                labels.BOUNDS: msgspec.json.encode(bounds).decode(),
            },
        },
        "spec": on_nodes([gpu.status.node])
        | {"restartPolicy": "Always", "terminationGracePeriodSeconds": grace, "containers": [container]},
    }
    given = with_gpus(settings.gpu, injection, CONTAINER, [each.status.uuid for each in gpus])
    pod = _pod(model, settings, "engine", name, defaults, [own, given])
    return _with_adapter_claims(pod, adapter_claims(model.spec))


def _with_adapter_claims(pod: Object, claims: list[str]) -> Object:
    """A claim that the Pod has already keeps its volume, since some drivers hang on a second one."""
    if not claims:
        return pod
    present = {
        (volume.get("persistentVolumeClaim") or {}).get("claimName"): volume.get("name")
        for volume in pod["spec"].get("volumes", [])
    }
    volumes, mounts = [], []
    for index, claim in enumerate(claims):
        name = present.get(claim) or f"hotseat-adapters-{index}"
        mounts.append({"name": name, "mountPath": f"{ADAPTER_MOUNTS}/{claim}", "readOnly": True})
        if claim not in present:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
    more = {
        "metadata": {"annotations": {labels.ADAPTER_CLAIMS: " ".join(claims)}},
        "spec": {"volumes": volumes, "containers": [{"name": CONTAINER, "volumeMounts": mounts}]},
    }
    whole: Object = merged(pod, more)
    return whole


def engine_selector(model: ModelDeployment) -> dict[str, str]:
    return {labels.MODEL_UID: model.metadata.uid or "", labels.ROLE: "engine"}


def service(model: ModelDeployment) -> Object:
    port = {"name": "http", "port": 80, "targetPort": "http", "protocol": "TCP"}
    return {
        "metadata": metadata(model, "model") | {"name": model.service_name},
        "spec": {"selector": engine_selector(model), "ports": [port]},
    }


def _pod(
    model: ModelDeployment, settings: Settings, role: str, name: str, defaults: Object, own: list[Object]
) -> Object:
    """Merges our defaults, then the user's template, and then the parts that a template may not change."""
    spec = model.spec
    env: list[Object] = [
        {"name": "HOME", "value": str(_STATE_DIR)},
        {"name": "TMPDIR", "value": str(_STATE_DIR)},
        {"name": FORMAT_VARIABLE, "value": settings.log_format},
    ]
    hub = settings.hub
    # The proxy is for downloads, and spans go straight to their collector.
    collector = urlsplit(settings.traces_endpoint).hostname if hub.proxy else None
    ways = {
        "HF_ENDPOINT": hub.endpoint,
        "HTTP_PROXY": hub.proxy,
        "HTTPS_PROXY": hub.proxy,
        "NO_PROXY": ",".join(filter(None, [hub.no_proxy, collector])),
        ENDPOINT_VARIABLE: settings.traces_endpoint,
    }
    env += [{"name": variable, "value": value} for variable, value in ways.items() if value]
    volumes: list[Object] = [{"name": "state", "emptyDir": {}}]
    mounts: list[Object] = [{"name": "state", "mountPath": str(_STATE_DIR)}]
    if spec.hf_token_secret_ref:
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": spec.hf_token_secret_ref.dump()}})
    if claim := claim_of(spec):
        volumes.append({"name": "model", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": "model", "mountPath": CLAIM_MOUNT, "readOnly": True})
    if spec.gpu.count > 1:
        # NCCL needs more there than a container's 64Mi.
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    ownership: Object = {}
    if uses_cache(model, settings):
        env.append({"name": "HF_HUB_CACHE", "value": _CACHE_MOUNT})
        env.append({"name": "HOTSEAT_KERNEL_CACHE", "value": f"{_CACHE_MOUNT}/.kernels"})
        volumes.append({"name": "cache", "persistentVolumeClaim": {"claimName": CACHE_CLAIM}})
        mounts.append({"name": "cache", "mountPath": _CACHE_MOUNT})
        group = {"fsGroup": settings.model_cache.fs_group, "fsGroupChangePolicy": "OnRootMismatch"}
        ownership = {"spec": {"securityContext": group}}
    container = defaults | {
        "name": CONTAINER,
        "image": settings.images.engine,
        "imagePullPolicy": settings.images.pull_policy,
        "env": env,
        "volumeMounts": mounts,
        "securityContext": RESTRICTED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if spec.source_secret_ref:
        # A variable in `env` wins over these, so the Secret cannot ask for another GPU.
        container["envFrom"] = [{"secretRef": {"name": spec.source_secret_ref.name}}]
    disruption = KEEPS_ITS_NODE if role == "engine" else MAY_BE_EVICTED
    base = {
        "metadata": {"annotations": {"kubectl.kubernetes.io/default-container": CONTAINER} | disruption},
        "spec": RESTRICTED_POD
        | {
            "containers": [container],
            "volumes": volumes,
            "tolerations": settings.pool.tolerations,
            "imagePullSecrets": settings.images.pull_secrets,
        },
    }
    chart = {
        "metadata": {"labels": settings.engine.pod_labels, "annotations": settings.engine.pod_annotations},
        "spec": {"priorityClassName": settings.engine.priority_class_name or None},
    }
    identity = {
        "metadata": metadata(model, role) | {"name": name},
        "spec": {"nodeName": None, "containers": [{"name": CONTAINER, "command": ["hotseat-engine"]}]},
    }
    pod: Object = functools.reduce(merged, [base, ownership, chart, spec.pod_template, identity, *own])
    # Another container's image may ask for every GPU, as those for CUDA do.
    for field in {"containers", "initContainers"} & pod["spec"].keys():
        pod["spec"][field] = [
            other if (field, other.get("name")) == ("containers", CONTAINER) else merged(other, NO_GPU)
            for other in pod["spec"][field]
        ]
    return pod


def _pod_name(model: ModelDeployment, kind: str = "") -> str:
    """The name is chosen here and not by the API server, since the control token is derived from it."""
    return f"{model.metadata.name[:44].rstrip('-.')}-{kind}{secrets.token_hex(4)}"


def metadata(model: ModelDeployment, role: str) -> Object:
    name, uid = model.metadata.name, model.metadata.uid or ""
    return {
        "namespace": model.metadata.namespace,
        "labels": {labels.ROLE: role, labels.MODEL: label_value(name), labels.MODEL_UID: uid},
        "annotations": {labels.MODEL: name},
        "ownerReferences": [MODELS.reference(name, uid) | {"controller": True}],
    }
