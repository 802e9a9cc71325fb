"""After a `helm upgrade`, engines are replaced one at a time on each GPU."""

import time
from collections.abc import Iterable, Mapping

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.settings import Engine, Settings
from hotseat_operator.kube.pods.control_key import control_token
from hotseat_operator.kube.runtime.client import Object
from hotseat_operator.policy.lifecycle.inputs import digest

# An upgrade whose new Pod never gets ready holds the others up for this long, and then goes on beside them.
_LONGEST_SECONDS = 600.0


def release_of(settings: Settings, control_key: bytes) -> str:
    """Hashes the settings that engine Pods are made from. Pods that have another hash are upgraded."""
    cache = [settings.model_cache.enabled, settings.model_cache.fs_group]
    chosen = [settings.images.engine, settings.gpu.dump(), settings.hub.dump(), cache, settings.log_format]
    # With the defaults, the hash is the one that earlier releases made.
    chosen += [settings.engine.dump()] if settings.engine != Engine() else []
    chosen += [settings.traces_endpoint] if settings.traces_endpoint else []
    return digest(chosen, control_token(control_key, ""))


class Upgrades:
    """Owns, for each GPU, which model is being upgraded on it and since when."""

    def __init__(self, state: ClusterState, models: Mapping[str, ModelDeployment], release: str) -> None:
        """The caches must be full, since it finds in them the upgrades that the last leader began."""
        # It changes when the control key is rotated.
        self.release = release
        self._state = state
        self._models = models
        self._under_way: dict[str, tuple[str, float]] = {}
        for model in models.values():
            engines = state.pods_of(model, "engine")
            old = list(filter(self._is_old, engines))
            if old and not all(map(self._is_old, engines + state.pods_of(model, "sizing"))):
                self._under_way |= dict.fromkeys(labels.gpus(old[-1]), (model.key, time.monotonic()))

    def begin(self, model: ModelDeployment, gpus: Iterable[str]) -> bool:
        """Claims these GPUs for the model's upgrade. Returns False if another model has one of them."""
        holders = {gpu: self._holder(gpu) for gpu in gpus}
        if any(holder not in (None, model.key) for holder in holders.values()):
            return False
        for gpu, holder in holders.items():
            if holder is None and self._under_way.get(gpu, ("",))[0] != model.key:
                self._under_way[gpu] = (model.key, time.monotonic())
        return True

    def _holder(self, gpu: str) -> str | None:
        """A claim lasts until the old Pod has gone."""
        key, since = self._under_way.get(gpu, ("", 0.0))
        model = self._models.get(key)
        pods = self._state.pods_of(model, "engine") if model else []
        remains = any(self._is_old(pod) and gpu in labels.gpus(pod) for pod in pods)
        return key if remains and time.monotonic() < since + _LONGEST_SECONDS else None

    def _is_old(self, pod: Object) -> bool:
        return labels.annotation(pod, labels.RELEASE) != self.release
