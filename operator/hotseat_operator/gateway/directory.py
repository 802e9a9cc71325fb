"""The gateway's view of the models: which name means which, and where each one's replicas are."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.timeline import Timeline
from hotseat_shared.refusal import Refusal

# When a namespace gives up a name, requests for it wait this long before they go to another namespace's
# model, because the first model may be coming back.
HOLD_SECONDS = 30.0
_RETRY_SECONDS = 0.25
# Every model has this name, so a request may leave `model` out while there is only one.
_UNNAMED = ""


class Directory:
    """Owns the latest ModelDeployments, and the index of their names. `relay.py` and `views.py` read it.

    A watch, or `hotseat up`, calls `put` and `remove`. `reach` is the set of namespaces that a request's key
    may use, and a method that takes it answers as if there were no others.
    """

    def __init__(self) -> None:
        self.models: dict[str, ModelDeployment] = {}
        # Every namespace that has been seen. A name that begins with one and a slash belongs to it alone.
        self.namespaces: set[str] = set()
        self.timeline = Timeline()
        self._keys_by_name: defaultdict[str, set[str]] = defaultdict(set)
        # Until when each name is held, for each namespace that has given it up.
        self._holds: dict[str, dict[str, float]] = {}
        self._changed: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def put(self, model: ModelDeployment) -> None:
        before, self.models[model.key] = self.models.get(model.key), model
        self.namespaces.add(model.metadata.namespace)
        for name in _names(model):
            self._keys_by_name[name].add(model.key)
        if before:
            self._give_up(before, _names(before) - _names(model))
        self.timeline.note(model)
        self._notify(model.key)

    def remove(self, key: str) -> None:
        if model := self.models.pop(key, None):
            self._give_up(model, _names(model))
        self.timeline.forget(key)
        self._notify(key)

    async def change(self, key: str) -> None:
        """Returns at the model's next change."""
        await self._changed[key].wait()

    def find(self, name: str, reach: Container[str]) -> list[ModelDeployment]:
        """Every model that `name` could mean."""
        prefix, slash, _ = name.partition("/")
        if slash and prefix in self.namespaces and prefix in reach:
            if name in self.models:
                return [self.models[name]]
            reach = {prefix}
        claimants = (self.models[key] for key in sorted(self._keys_by_name.get(name, ())))
        return [model for model in claimants if model.metadata.namespace in reach]

    def resolve(self, name: str, reach: Container[str]) -> ModelDeployment:
        """The one model that `name` means. An unknown or ambiguous name is refused."""
        found = self.find(name, reach)
        if len(found) == 1:
            return found[0]
        if name == _UNNAMED:
            raise Refusal(400, "model is required; GET /v1/models lists them", param="model")
        if found:
            cause = f"is ambiguous; use one of: {', '.join(model.key for model in found)}"
        else:
            known = ", ".join(name for name, _ in self.listing(reach)[:100])
            cause = f"does not exist; known models: {known or 'none'}"
        raise Refusal(404, f"model {name[:253]} {cause}", param="model", code="model_not_found")

    async def addressee(self, name: str, reach: Container[str]) -> ModelDeployment:
        """The model that a request goes to. It waits while the name is held for another namespace."""
        while True:
            model = self.resolve(name, reach)
            if name == model.key or not any(
                holder != model.metadata.namespace and holder in reach and time.monotonic() < until
                for holder, until in self._holds.get(name, {}).items()
            ):
                return model
            await asyncio.sleep(_RETRY_SECONDS)

    def listing(self, reach: Container[str]) -> list[tuple[str, ModelDeployment]]:
        """Each served name while it is unique, and `namespace/name` for a model left without one."""
        listed = []
        for key, model in sorted(self.models.items()):
            if model.metadata.namespace in reach:
                unique = [name for name in model.served_names if self.find(name, reach) == [model]]
                listed += [(name, model) for name in unique or [key]]
        return listed

    def _give_up(self, model: ModelDeployment, names: set[str]) -> None:
        if not names:
            return
        now = time.monotonic()
        self._holds = {name: holds for name, holds in self._holds.items() if max(holds.values()) > now}
        for name in names:
            self._holds.setdefault(name, {})[model.metadata.namespace] = now + HOLD_SECONDS
            self._keys_by_name[name].discard(model.key)
            if not self._keys_by_name[name]:
                del self._keys_by_name[name]

    def _notify(self, key: str) -> None:
        if changed := self._changed.pop(key, None):
            changed.set()


def _names(model: ModelDeployment) -> set[str]:
    bare = {model.metadata.name, *model.served_names}
    return {_UNNAMED, *bare, *(f"{model.metadata.namespace}/{name}" for name in bare)}
