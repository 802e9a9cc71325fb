"""ModelDeployment: one model to serve. The docstrings of its fields are their descriptions in the CRD."""

import contextlib
import re
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, field_validator, model_validator

from hotseat_engine.contract import MOST_ADAPTERS, ModelSize, Sizing
from hotseat_operator.api.conditions import Conditions
from hotseat_operator.api.fields import (
    DNS_LABEL,
    DNS_NAME,
    SERVICE_NAME,
    ApiModel,
    Duration,
    Observed,
    Rule,
    Size,
    matching,
    seconds,
)
from hotseat_shared.sizes import parse_size

_SOURCE = (
    r"^((hf://)?\w[\w.-]*(/\w[\w.-]*)?|pvc://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/[^\n]*)?|(file://)?/[^\n]*"
    r"|(s3|gs|az)://\w[\w.-]*(/[^\n]*)?)$"
)
# `args` may not hold these engine flags. Each key says what sets them instead.
_TAKEN_FLAGS = {
    "spec.revision": "--revision",
    "spec.servedNames": "--served-model-name",
    "spec.dtype": "--dtype",
    "spec.maxModelLen": "--max-model-len",
    "spec.gpu.count": "--tensor-parallel-size|-tp",
    "spec.gpu.maxMemory": "--gpu-memory-utilization",
    "spec.sharing.sleepLevel": "--sleep-level",
    "spec.drainTimeout": "--drain-timeout",
    "the operator": "--device|--host|--port|--control-port|--state-dir|--enable-sleep-mode|--output",
}


def _leaves_out(flags: str, owner: str) -> Rule:
    pattern = "^(" + re.sub(r"(?<=\w)-", "[-_]", flags) + ")(=|$)"
    return Rule(
        f"must not hold {flags.replace('|', ', ')}: {owner} sets that",
        f"self.all(a, !a.matches(r'{pattern}'))",
        lambda args: not any(re.match(pattern, arg) for arg in args),
    )


Name = Annotated[
    str, Field(max_length=253), matching(DNS_NAME, "must be lower-case letters, digits, - and .")
]
ServiceName = Annotated[
    str,
    Field(max_length=63),
    matching(SERVICE_NAME, "must begin with a letter, and hold only lower-case letters, digits and -"),
]
Source = Annotated[
    str,
    Field(max_length=1024),
    matching(
        _SOURCE,
        "must be hf://org/name, org/name, pvc://claim/path, s3://bucket/prefix (or gs:// or az://) "
        "or an absolute path",
    ),
]
Revision = Annotated[str, Field(min_length=1, max_length=253)]
ServedName = Annotated[str, Field(max_length=253), matching(r"^[^\s-]\S*$", "must be a name with no spaces")]
Args = Annotated[
    list[Annotated[str, Field(max_length=2048)]],
    Field(max_length=64),
    Rule(
        "must hold a variable only as a flag's value, like --api-key=$(KEY)",
        r"self.all(a, !a.matches(r'^[^=]*\$\('))",
        lambda args: not any(re.match(r"[^=]*\$\(", arg) for arg in args),
    ),
    *(_leaves_out(flags, owner) for owner, flags in _TAKEN_FLAGS.items()),
]


class SecretKeyRef(ApiModel):
    name: Name
    key: Annotated[str, Field(min_length=1)] = "HF_TOKEN"


class SecretRef(ApiModel):
    name: Name


class Adapter(ApiModel):
    name: ServedName
    """The value of `model` that it answers to."""
    model: Source
    """Where PEFT's files are, in any of the forms of spec.model."""
    revision: Revision = "main"
    """A branch, tag or commit on the hub."""


_BY_NAME: dict[str, Any] = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}


class Requirement(ApiModel):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = []

    def matches(self, labels: dict[str, str]) -> bool:
        present = labels.get(self.key) in self.values if self.operator.endswith("In") else self.key in labels
        return present == (self.operator in ("In", "Exists"))


class Selector(ApiModel):
    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


class Gpu(ApiModel):
    count: Annotated[int, Field(ge=1, le=64)] = 1
    """GPUs for each replica: of one product, on one node. With several, it computes alone on them."""
    min_memory: Size | None = None
    """The least that it gets while awake. Default: overhead, weights, and the KV that its requests need."""
    max_memory: Size | None = None
    """The most that it gets. Default: as much as it can use."""
    selector: Selector = Selector()
    """The SharedGPUs that it may use, by label."""


class Sharing(ApiModel):
    max_wait: Duration = "5s"
    """The target for a request's longest time without the GPU."""
    timeout: Duration | None = None
    """A request gets a 503 after this long without the GPU. Default: 10m, or twice maxWait if longer."""
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Higher wins. A point counts as five seconds of waiting, up to half of the other's timeout."""
    always_awake: bool = False
    """It keeps its weights and its least KV on the GPU at all times."""
    sleep_level: Annotated[int, Field(ge=1, le=2)] = 1
    """Where a sleeper's weights wait. 1: in host memory; 2: on disk."""
    stop_after: Duration | None = None
    """Its worker stops after this long without a request. Default: only when the room is needed."""

    @property
    def timeout_seconds(self) -> float:
        return seconds(self.timeout) if self.timeout else max(600.0, 2 * seconds(self.max_wait))


class Autoscaling(ApiModel):
    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """With 0, an idle model has no replica, and the gateway holds its first requests while one starts."""
    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Default: minReplicas, and at least 1."""
    target_requests: Annotated[int, Field(ge=1, le=1_000_000)] = 32
    """The requests, running and waiting, that each replica should have at most."""
    scale_down_after: Duration = "10m"
    """A replica leaves once it has not been needed for this long."""

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)


_REPLICAS_IN_ORDER = Rule(
    "minReplicas must not be above maxReplicas",
    "!has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
    lambda autoscaling: autoscaling.min_replicas <= autoscaling.most_replicas,
)
_MEMORY_IN_ORDER = Rule(
    "minMemory must not be above maxMemory",
    "!has(self.minMemory) || !has(self.maxMemory) || "
    "!quantity(string(self.minMemory)).isGreaterThan(quantity(string(self.maxMemory)))",
    lambda gpu: (
        None in (gpu.min_memory, gpu.max_memory) or parse_size(gpu.min_memory) <= parse_size(gpu.max_memory)
    ),
)
_NOT_STOPPED_IF_AWAKE = Rule(
    "alwaysAwake and stopAfter exclude each other",
    "!self.alwaysAwake || !has(self.stopAfter)",
    lambda sharing: not (sharing.always_awake and sharing.stop_after),
)
SERVICE_NAME_RULE = {
    "rule": f"has(self.spec.serviceName) || self.metadata.name.matches(r'{SERVICE_NAME}')",
    "message": "metadata.name is not a legal Service name (at most 63 lower-case letters, digits and -, "
    "beginning with a letter); change it, or set spec.serviceName",
}
ADAPTER_NAME_RULE = {
    "rule": "!has(self.spec.adapters) || self.spec.adapters.all(a, a.name != self.metadata.name && "
    "!(has(self.spec.servedNames) && a.name in self.spec.servedNames))",
    "message": "spec.adapters holds a name that the model itself has, in metadata.name or spec.servedNames; "
    "rename the adapter",
}


class Spec(ApiModel):
    model: Source
    """hf://org/name, org/name, pvc://claim/path, s3://bucket/prefix, gs://..., az://..., or /a/path."""
    revision: Revision = "main"
    """A branch, tag or commit on the hub."""
    hf_token_secret_ref: SecretKeyRef | None = None
    """A hub token. It is given to the Pod, and never read by the operator."""
    source_secret_ref: SecretRef | None = None
    """Credentials for object storage. Its entries become the Pod's variables; the operator never reads it."""
    served_names: Annotated[list[ServedName], Field(min_length=1, max_length=16)] | None = None
    """The values of `model` that it answers to. Default: metadata.name."""
    service_name: ServiceName | None = None
    """Default: metadata.name."""
    service_routing: Literal["direct", "gateway"] | None = None
    """gateway sends its Service through the gateways. Default: direct, unless minReplicas is 0."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """auto is the checkpoint's own."""
    quantization: Literal["fp8"] | None = None
    """Quantizes 16-bit weights as they load. A checkpoint that is quantized already needs no field."""
    adapters: Annotated[list[Adapter], Field(max_length=MOST_ADAPTERS, json_schema_extra=_BY_NAME)] = []
    """Up to 256 LoRA adapters. A change restarts no Pod, unless an adapter needs another claim mounted."""
    max_model_len: Annotated[int, Field(ge=2, le=2**30)] | None = None
    """The longest request, in tokens. Default: the model's own, lowered if the GPU cannot hold it."""
    replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    """With autoscaling, only 0 has an effect: it turns the model off."""
    autoscaling: Annotated[Autoscaling, _REPLICAS_IN_ORDER] | None = None
    """When set, it decides the number of replicas."""
    gpu: Annotated[Gpu, _MEMORY_IN_ORDER] = Gpu()
    sharing: Annotated[Sharing, _NOT_STOPPED_IF_AWAKE] = Sharing()
    drain_timeout: Duration = "5m"
    """How long a retiring Pod may finish its requests."""
    args: Args = []
    """More flags for the engine."""
    pod_template: dict[str, Any] = {}
    """A PodTemplateSpec to merge into the engine and sizing Pods, whose container is named engine."""

    @field_validator("adapters")
    @classmethod
    def _names_differ(cls, adapters: list[Adapter]) -> list[Adapter]:
        for name, count in Counter(adapter.name for adapter in adapters).items():
            if count > 1:
                raise ValueError(f"has {count} adapters named {name}; rename or remove one")
        return adapters

    @property
    def scales_to_zero(self) -> bool:
        return self.autoscaling is not None and self.autoscaling.min_replicas == 0

    @property
    def routing(self) -> Literal["direct", "gateway"]:
        return self.service_routing or ("gateway" if self.scales_to_zero else "direct")

    @property
    def adapters_in_args(self) -> list[str]:
        """The names that `args` gives to `--lora-modules`, each as NAME=PATH or in JSON."""
        names, inside = [], False
        for arg in self.args:
            if arg.startswith("-"):
                flag, _, arg = arg.partition("=")
                inside = flag.replace("_", "-") == "--lora-modules"
            if inside and arg.lstrip().startswith("{"):
                with contextlib.suppress(ValueError, KeyError, RecursionError):
                    names.append(str(msgspec.json.decode(arg)["name"]))
            elif inside and "=" in arg:
                names.append(arg.partition("=")[0])
        return names


class ReplicaStatus(Observed):
    pod: str
    gpus: list[str]
    state: str
    grant_bytes: int = 0
    kv_offloading_bytes: int | None = None
    """Its pool for KV in host memory. The event PoolLowered says why one is below the default."""
    requests: int = 0
    """Open requests, running or waiting, when its state was last written."""
    url: str | None = None
    """Where the gateway reaches it. Unset while it takes no new requests."""
    has_served: bool = False
    """It has been ready at some time. Outdated, it is then kept through an interruption."""
    unready_adapters: list[str] = []
    """The adapters that it cannot serve, for which the gateway passes it over."""
    served_names: list[str] | None = None
    """The names that it answers to, if the model's have changed since it started."""


# The state of an adapter that no replica is loading.
PENDING = "Pending"


class AdapterStatus(Observed):
    name: str
    state: str
    """Ready if any replica serves it. Otherwise Loading, Failed, or Pending until it has a replica."""
    inputs: str = ""
    """A hash of the source and the revision that this entry is about."""
    resolved_revision: str | None = None
    """The commit that every replica is given."""
    reason: str | None = None
    """Why a replica cannot load it."""
    message: str | None = None

    @property
    def cause(self) -> str:
        """The message, for a sentence that names the adapter already."""
        return (self.message or "").removeprefix(f"adapter {self.name}: ")


class SizingStatus(Observed):
    inputs: str
    """A hash of the fields that the result depends on."""
    release: str = ""
    """A hash of the chart values that it depends on."""
    generation: int | None = None
    pod: str
    result: dict[str, Any]
    """What `hotseat-engine size` printed."""
    failures: int = 0
    retry_at: int | None = None
    """When a failed sizing is tried again, in seconds since 1970."""
    text_length: int | None = None
    """Its longest request under a release that served only text. A vision tower never lowers that."""
    keeps_generating: bool | None = None
    """A release that only generated has served it, so it generates whatever its checkpoint says."""

    @property
    def size(self) -> ModelSize | None:
        return msgspec.convert(self.result, Sizing).size


class Setback(Observed):
    revision: str
    """A hash of the revision that failed."""
    reason: str
    message: str


class WorkingRevision(Observed):
    format: int = 1
    spec: dict[str, Any]
    """The fields that its replicas are made from."""
    release: str = ""
    """A hash of its chart values."""
    settings: dict[str, Any] = {}
    """What those values add to a Pod, such as the engine's image."""
    sizing: SizingStatus
    """What status.sizing was for it."""
    replicas: int = 0
    """How many replicas it keeps while a change is under way. If that is stuck, it has all of them."""
    setback: Setback | None = None
    """The failure of a later revision that took this one's room. That revision is not started again."""


COMPLETE, PROGRESSING, STUCK, BLOCKED = "Complete", "Progressing", "Stuck", "Blocked"


class Status(Observed):
    observed_generation: int | None = None
    observed_release: str | None = None
    """A hash of the chart values that this status is about."""
    rollout: str | None = None
    """Complete, Progressing, Stuck (a change has failed) or Blocked (something else is in the way)."""
    reason: str | None = None
    """The reason of the condition that matters most now."""
    message: str | None = None
    url: str | None = None
    gateway_port: int | None = None
    """The port on which the gateways serve this model alone. Its Service leads there if it is routed so."""
    resolved_revision: str | None = None
    task: str | None = None
    """generate, embed or rerank, as its checkpoint says."""
    images: bool | None = None
    """Whether every replica takes images."""
    max_model_len: int | None = None
    """The longest request that every replica takes."""
    state: str | None = None
    """The state of its most awake replica."""
    conditions: Conditions = []
    replicas: list[ReplicaStatus] = []
    draining: list[ReplicaStatus] = []
    """The replicas that are leaving, and still have requests to finish."""
    replica_count: int = 0
    desired_replicas: int | None = None
    """The number of replicas that autoscaling has decided on."""
    adapters: list[AdapterStatus] = []
    selector: str | None = None
    sizing: SizingStatus | None = None
    working_revision: WorkingRevision | None = None
    """The last revision that had a ready replica. Lost replicas are made from it until a later one has."""

    @property
    def text_length(self) -> int | None:
        """See `SizingStatus.text_length`. Until it is sized again, the replicas of that release tell it."""
        if self.sizing and (size := self.sizing.size) and size.image_memory is None:
            return self.max_model_len
        return self.sizing.text_length if self.sizing else None

    @property
    def keeps_generating(self) -> bool:
        """See `SizingStatus.keeps_generating`. Programs may score with a reranker through its completions."""
        if self.sizing is None:
            return False
        size = self.sizing.size
        return bool(self.sizing.keeps_generating or (size and size.image_memory is None))


_OTHER_METADATA = {
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
}


_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_WORD_ADVICE = "must be up to 63 letters, digits, -, _ and ., with a letter or digit at each end"
_Key = Annotated[str, matching(rf"^({DNS_NAME[1:-1]}/)?{_WORD}$", f"{_WORD_ADVICE}, after any prefix/")]
_LabelValue = Annotated[str, matching(rf"^({_WORD})?$", _WORD_ADVICE)]


class Metadata(ApiModel):
    name: Name
    namespace: Annotated[str, matching(DNS_LABEL, "must be lower-case letters, digits and -")] = "default"
    labels: dict[_Key, _LabelValue] | None = None
    annotations: dict[_Key, str] | None = None
    uid: str | None = None
    generation: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_is_not_used(cls, data: Any) -> Any:
        """Drops standard metadata, so that only a misspelt field is refused. Stored objects always pass."""
        if not isinstance(data, dict):
            return data
        unused = data.keys() - cls.model_fields.keys() if "uid" in data else _OTHER_METADATA
        return {name: value for name, value in data.items() if name not in unused}


class ModelDeployment(ApiModel):
    """A model that takes turns with others on a shared GPU."""

    api_version: Literal["hotseat.dev/v1alpha1"]
    kind: Literal["ModelDeployment"]
    metadata: Metadata
    spec: Spec
    status: Status = Status()

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def is_at_zero(self) -> bool:
        """Whether autoscaling has left it without a replica, until a request comes."""
        return self.spec.scales_to_zero and self.spec.replicas > 0 and not self.status.desired_replicas

    @property
    def served_names(self) -> list[str]:
        return self.spec.served_names or [self.metadata.name]

    @property
    def adapter_names(self) -> list[str]:
        """An engine refuses `args` that give an adapter the model's name or none, so those do not count."""
        refused = {"", *self.served_names}
        names = (*(adapter.name for adapter in self.spec.adapters), *self.spec.adapters_in_args)
        return [name for name in dict.fromkeys(names) if name not in refused]

    @property
    def spellings(self) -> set[tuple[str, str]]:
        """Each name that a request may give, with the adapter that it means, or "" for the model itself."""
        bare = {(name, "") for name in (self.metadata.name, *self.served_names)}
        bare |= {(name, name) for name in self.adapter_names}
        within = {(f"{self.metadata.namespace}/{name}", adapter) for name, adapter in bare}
        return bare | within | {(f"{self.key}/{name}", name) for name in self.adapter_names}

    @property
    def service_name(self) -> str:
        return self.spec.service_name or self.metadata.name

    @model_validator(mode="after")
    def _has_a_service_name(self) -> "ModelDeployment":
        if not re.fullmatch(SERVICE_NAME, self.service_name):
            raise ValueError(SERVICE_NAME_RULE["message"])
        return self

    @model_validator(mode="after")
    def _has_names_of_its_own(self) -> "ModelDeployment":
        own = {self.metadata.name, *self.served_names}
        if taken := next((adapter.name for adapter in self.spec.adapters if adapter.name in own), None):
            raise ValueError(f"{ADAPTER_NAME_RULE['message']} {taken}")
        return self

    def with_defaults(self) -> dict[str, Any]:
        """The manifest, with the defaults that depend on other fields filled in too."""
        manifest = self.dump()
        del manifest["status"]
        manifest["spec"] |= {"servedNames": self.served_names, "serviceName": self.service_name}
        manifest["spec"]["serviceRouting"] = self.spec.routing
        if self.spec.autoscaling:
            manifest["spec"]["autoscaling"]["maxReplicas"] = self.spec.autoscaling.most_replicas
        timeout = self.spec.sharing.timeout_seconds
        default = (
            f"{timeout / 60:.0f}m" if timeout % 60 == 0 else f"{timeout:.3f}".rstrip("0").rstrip(".") + "s"
        )
        manifest["spec"]["sharing"].setdefault("timeout", default)
        return manifest
