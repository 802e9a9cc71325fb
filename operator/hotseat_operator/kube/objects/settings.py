"""The operator's settings, which the chart makes from its values."""

from typing import Any, Literal

from hotseat_operator.api.fields import ApiModel
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.api.shared_gpu import InjectionMethod
from hotseat_operator.policy.lifecycle.caps import Caps

# The container toolkit's CDI kind has the one device `all`. The device plug-in's has one for each UUID.
_MANAGEMENT_KIND = "management.nvidia.com/gpu"
_DEVICE_KIND = "k8s.device-plugin.nvidia.com/gpu"


class Cdi(ApiModel):
    annotation_prefix: str = "nvidia.cdi.k8s.io/container."
    kind: str = _MANAGEMENT_KIND
    device_kind: str = ""

    @property
    def engine_kind(self) -> str:
        """A `kind` of the user's own, such as nvidia-ctk's nvidia.com/gpu, has both `all` and the UUIDs."""
        return self.device_kind or (_DEVICE_KIND if self.kind == _MANAGEMENT_KIND else self.kind)


class GpuSettings(ApiModel):
    """The defaults are the chart's, for `hotseat doctor` before an install."""

    injection: Literal["auto"] | InjectionMethod = "auto"
    runtime_class_name: str = "nvidia"
    cdi: Cdi = Cdi()


class Pool(ApiModel):
    node_selector: dict[str, str]
    gpus_per_node: int | None = None
    cpu_devices: list[str]
    tolerations: list[dict[str, Any]]


class Images(ApiModel):
    operator: str
    engine: str
    pull_policy: str
    pull_secrets: list[dict[str, str]]


class Hub(ApiModel):
    endpoint: str = ""
    proxy: str = ""
    no_proxy: str = ""


class ModelCache(ApiModel):
    enabled: bool = False
    size: str = "200Gi"
    storage_class_name: str | None = None
    access_mode: str = "ReadWriteMany"
    fs_group: int | None = None


class Engine(ApiModel):
    """The defaults are the chart's, for an upgrade that reuses the values of an earlier release."""

    resources: dict[str, Any] = {"requests": {"cpu": "50m"}}
    sizing_resources: dict[str, Any] = {"requests": {"cpu": "50m", "memory": "256Mi"}}
    priority_class_name: str = ""
    pod_labels: dict[str, str] = {}
    pod_annotations: dict[str, str] = {}


class NetworkPolicies(ApiModel):
    enabled: bool = False
    # NetworkPolicy peers that may call an engine, beside the gateway and the engine's own namespace.
    engine_clients: list[dict[str, Any]] = []
    # The peers that may read metrics, which an engine has on the same port.
    scrapers: list[dict[str, Any]] = []


class Settings(ApiModel):
    namespace: str
    # The operator's own Deployment, which owns the reservation Pods.
    deployment: str
    reservation_priority_class: str
    images: Images
    pool: Pool
    gpu: GpuSettings
    health: HealthSettings = HealthSettings()
    # If it is empty, all namespaces are watched.
    watch_namespaces: list[str] = []
    log_format: Literal["json", "text"] = "json"
    # Where engines send their traces.
    traces_endpoint: str = ""
    hub: Hub = Hub()
    model_cache: ModelCache = ModelCache()
    network_policies: NetworkPolicies = NetworkPolicies()
    caps: Caps = Caps()
    engine: Engine = Engine()
    # The user's Secret with the control key. If it is empty, the operator draws the key.
    control_key_secret: str = ""
