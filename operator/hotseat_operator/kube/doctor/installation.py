"""Finds the settings to check a cluster against: those of its Hotseat, or else those of a default install."""

from hotseat_operator.kube.objects.settings import Images, Pool, Settings
from hotseat_operator.kube.runtime.client import DEPLOYMENTS, NAMESPACES, Client

# These two are the chart's defaults.
_NODE_SELECTOR = {"nvidia.com/gpu.present": "true"}
_TOLERATIONS = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
# The base of Hotseat's images. A probe needs only a shell, and glibc for the nvidia-smi that it is given.
_IMAGE = "docker.io/library/python:3.11-slim-bookworm"


async def installed_settings(client: Client, namespace: str | None) -> Settings | None:
    selector = "app.kubernetes.io/name=hotseat,app.kubernetes.io/component=operator"
    for deployment in (await client.list(DEPLOYMENTS, namespace=namespace, labels=selector))["items"]:
        (container,) = (
            each
            for each in deployment["spec"]["template"]["spec"]["containers"]
            if each["name"] == "operator"
        )
        arguments = container["args"]
        # The cluster's release may be a later one than this command's.
        return Settings.model_validate_json(arguments[arguments.index("--settings") + 1], extra="ignore")
    return None


async def default_settings(
    client: Client, namespace: str | None, node_selector: dict[str, str] | None, image: str | None
) -> Settings:
    """The probe Pods go to the namespace of the install if that exists, and otherwise to `default`."""
    home = namespace or "hotseat"
    images = {"operator": image or _IMAGE, "engine": "", "pullPolicy": "IfNotPresent", "pullSecrets": []}
    selector = _NODE_SELECTOR if node_selector is None else node_selector
    return Settings.model_validate(
        {
            "namespace": home if await client.get(NAMESPACES, None, home) else "default",
            "deployment": "",
            "reservationPriorityClass": "",
            "images": Images.model_validate(images),
            "pool": Pool.model_validate(
                {"nodeSelector": selector, "cpuDevices": [], "tolerations": _TOLERATIONS}
            ),
            "gpu": {},
        }
    )
