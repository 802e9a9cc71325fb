"""The models that are to be served, each within its namespace's caps."""

from collections import defaultdict

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.policy.lifecycle.caps import Caps


class Admission:
    """Owns every model, as it was asked for and as it is run.

    A model that asks for more than its cap is served all the same, with less. Models come and go through
    `Triggers.put_model` and `Triggers.remove_model`, which also queue the reconciles that follow.
    """

    def __init__(self, caps: Caps) -> None:
        self.models: dict[str, ModelDeployment] = {}
        # Why a model runs with less than it asks.
        self.cuts: dict[str, Problem] = {}
        self._caps = caps
        self._asked: dict[str, ModelDeployment] = {}
        # By namespace, the alwaysAwake models: each one's creation time, key, and replicas times GPUs.
        self._rivals: defaultdict[str, dict[str, tuple[str, str, int]]] = defaultdict(dict)
        self._refused: defaultdict[str, set[str]] = defaultdict(set)

    def put(self, model: ModelDeployment, created: str) -> set[str]:
        """Adds or updates a model. Returns the keys of the other models whose terms this has changed."""
        self._asked[model.key], spec = model, model.spec
        # The cap counts all that autoscaling may add, so that one model's traffic changes no other's terms.
        most = spec.autoscaling.most_replicas if spec.autoscaling and spec.replicas else spec.replicas
        places = most * spec.gpu.count
        claim = (created, model.key, places) if spec.sharing.always_awake else None
        others = self._claim(model.key, claim)
        self._apply_caps(model.key)
        return others

    def remove(self, key: str) -> set[str]:
        for known in (self._asked, self.models, self.cuts):
            known.pop(key, None)
        return self._claim(key, None)

    def _claim(self, key: str, claim: tuple[str, str, int] | None) -> set[str]:
        """Shares out the cap on alwaysAwake again, oldest model first. Returns the others that it affects."""
        namespace = key.partition("/")[0]
        rivals, left, refused = self._rivals[namespace], self._caps.of(namespace).max_always_awake, set()
        if left is None or rivals.get(key) == claim:
            return set()
        rivals.pop(key, None)
        rivals |= {key: claim} if claim else {}
        for _, rival, places in sorted(rivals.values()):
            if places > left:
                refused.add(rival)
            else:
                left -= places
        changed, self._refused[namespace] = (refused ^ self._refused[namespace]) - {key}, refused
        for other in changed:
            self._apply_caps(other)
        return changed

    def _apply_caps(self, key: str) -> None:
        model, cuts = self._asked[key], []
        sharing, namespace = model.spec.sharing, model.metadata.namespace
        cap = self._caps.of(namespace)
        if cap.max_priority is not None and sharing.priority > cap.max_priority:
            cuts.append(
                f"priority counts as {cap.max_priority}, the most that namespace {namespace} may have"
            )
            sharing = sharing.model_copy(update={"priority": cap.max_priority})
        if key in self._refused[namespace]:
            cuts.append(
                f"alwaysAwake is ignored, as namespace {namespace} may have {cap.max_always_awake} of those"
            )
            sharing = sharing.model_copy(update={"always_awake": False})
        self.cuts.pop(key, None)
        if cuts:
            model = model.model_copy(update={"spec": model.spec.model_copy(update={"sharing": sharing})})
            self.cuts[key] = Problem(
                "Capped", f"{'; '.join(cuts)}. Ask for less, or have the chart's caps raised."
            )
        self.models[key] = model
