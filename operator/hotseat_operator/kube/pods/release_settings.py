"""The chart's values that go into an engine's Pod. A model's last working revision keeps a copy of them."""

from collections.abc import Mapping
from typing import Any

from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.pods.builders import CONTAINER
from hotseat_operator.kube.pods.storage import CACHE_CLAIM, claims_in
from hotseat_operator.kube.runtime.client import Object
from hotseat_shared.logs import FORMAT_VARIABLE

_KEPT: dict[str, Any] = {
    "images": {"engine", "pull_policy", "pull_secrets"},
    "model_cache": {"enabled", "fs_group"},
    **dict.fromkeys(("gpu", "hub", "log_format", "engine"), True),
}


def kept(settings: Settings) -> Object:
    return settings.model_dump(mode="json", by_alias=True, include=_KEPT)


def shown_by(pod: Object, settings: Settings) -> Object:
    """Reads the values from a Pod of an earlier release, which kept no copy. `settings` supplies the rest."""
    spec = pod["spec"]
    container = next(each for each in spec["containers"] if each["name"] == CONTAINER)
    variables = {each["name"]: each.get("value", "") for each in container.get("env", [])}
    hub = {"endpoint": "HF_ENDPOINT", "proxy": "HTTPS_PROXY", "noProxy": "NO_PROXY"}
    return kept(settings) | {
        "images": {
            "engine": container["image"],
            "pullPolicy": container["imagePullPolicy"],
            "pullSecrets": spec.get("imagePullSecrets", []),
        },
        "modelCache": {
            "enabled": CACHE_CLAIM in claims_in(pod),
            "fsGroup": spec.get("securityContext", {}).get("fsGroup"),
        },
        "hub": {field: variables.get(variable, "") for field, variable in hub.items()},
        "logFormat": "text" if variables.get(FORMAT_VARIABLE) == "text" else "json",
        "engine": {},
    }


def restored(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Returns the settings with these values put back."""
    whole = settings.dump()
    for name, value in values.items():
        whole[name] = whole[name] | value if name in ("images", "modelCache") else value
    return Settings.model_validate(whole, extra="ignore")
