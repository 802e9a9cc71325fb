"""After a `helm upgrade`, engines are replaced one at a time on each GPU."""

import time

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import Cluster
from hotseat_operator.kube.runtime.client import Object

# One whose new Pod never gets ready holds the others up for this long, and then goes on beside them.
_LONGEST_SECONDS = 600.0


class Upgrades:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # For each GPU, the model whose replica is being replaced, and since when.
        self._under_way: dict[str, tuple[str, float]] = {}
        # Those that the last leader began.
        for model in cluster.models.values():
            old = [pod for pod in cluster.pods_of(model, "engine") if cluster.is_of_another_release(pod)]
            others = cluster.pods_of(model, "engine") + cluster.pods_of(model, "sizing")
            for gpu in (
                labels.gpus(old[-1]) if old and not all(map(cluster.is_of_another_release, others)) else []
            ):
                self._under_way[gpu] = (model.key, time.monotonic())

    def begin(self, model: ModelDeployment, old: Object) -> bool:
        """Whether this Pod's successor may be sized and started now."""
        holders = {gpu: self._holder(gpu) for gpu in labels.gpus(old)}
        if any(holder not in (None, model.key) for holder in holders.values()):
            return False
        for gpu, holder in holders.items():
            if holder is None and self._under_way.get(gpu, ("",))[0] != model.key:
                self._under_way[gpu] = (model.key, time.monotonic())
        return True

    def _holder(self, gpu: str) -> str | None:
        """A turn lasts until the old Pod has gone."""
        key, since = self._under_way.get(gpu, ("", 0.0))
        model = self._cluster.models.get(key)
        pods = self._cluster.pods_of(model, "engine") if model else []
        left = any(self._cluster.is_of_another_release(pod) and gpu in labels.gpus(pod) for pod in pods)
        return key if left and time.monotonic() < since + _LONGEST_SECONDS else None
