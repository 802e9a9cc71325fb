"""The gateway's view of the models: which name means which, and where each one's replicas are."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.gateway.timeline import Timeline
from hotseat_shared.http.refusal import Refusal

# When a namespace gives up a name, requests for it wait this long before they go to another namespace's
# model, because the first model may be coming back.
HOLD_SECONDS = 30.0
_RETRY_SECONDS = 0.25
# Every model has this name, so a request may leave `model` out while there is only one.
_UNNAMED = ""
# A model's key, and the name of one of its adapters or "".
_Claimant = tuple[str, str]


@dataclass(frozen=True)
class Addressee:
    """What a name means: a model, or one of its adapters."""

    model: ModelDeployment
    adapter: str | None = None

    @property
    def key(self) -> str:
        """The name that means nothing else: `namespace/model`, or `namespace/model/adapter`."""
        return f"{self.model.key}/{self.adapter}" if self.adapter else self.model.key


@dataclass(frozen=True)
class OneModel(Container[str]):
    """A reach that holds one model and its adapters, provided that the `namespaces` hold that model's."""

    key: str
    namespaces: Container[str]

    def __contains__(self, namespace: object) -> bool:
        return namespace == self.key.partition("/")[0] and namespace in self.namespaces


class Directory:
    """Owns the latest ModelDeployments, and the index of their names. `relay/` and `views/` read it.

    A watch, or `hotseat up`, calls `put` and `remove`. `reach` is the set of namespaces that a request's key
    may use, or `OneModel`, and a method that takes it answers as if there were no others.
    """

    def __init__(self, wake: Callable[[str], None] = lambda key: None) -> None:
        """`wake` asks the operator for a replica of a model that is at zero. It may be called often."""
        self.wake = wake
        self._listeners: list[Callable[[str], None]] = []
        self.models: dict[str, ModelDeployment] = {}
        # Every namespace that has been seen. A name that begins with one and a slash belongs to it alone.
        self.namespaces: set[str] = set()
        self.timeline = Timeline()
        self._claimants: defaultdict[str, set[_Claimant]] = defaultdict(set)
        # Until when each name is held, for each namespace that has given it up.
        self._holds: dict[str, dict[str, float]] = {}
        self._changed: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """The listener is called with the key of each model that changes or goes."""
        self._listeners.append(listener)

    def put(self, model: ModelDeployment) -> None:
        before, self.models[model.key] = self.models.get(model.key), model
        self.namespaces.add(model.metadata.namespace)
        # Most changes are of the status, and a model with many adapters has many names.
        if before is None or _naming(before) != _naming(model):
            self._rename(model.metadata.namespace, _claims(before) if before else set(), _claims(model))
        self.timeline.note(model)
        self._notify(model.key)

    def remove(self, key: str) -> None:
        if model := self.models.pop(key, None):
            self._rename(model.metadata.namespace, _claims(model), set())
        self.timeline.forget(key)
        self._notify(key)

    async def change(self, key: str) -> None:
        """Returns at the model's next change."""
        await self._changed[key].wait()

    def find(self, name: str, reach: Container[str]) -> list[Addressee]:
        """Every model and adapter that `name` could mean."""
        prefix, slash, _ = name.partition("/")
        claimants = sorted(each for each in self._claimants.get(name, ()) if _may_reach(reach, each[0]))
        found = [Addressee(self.models[key], adapter or None) for key, adapter in claimants]
        if slash and prefix in self.namespaces and prefix in reach:
            if exact := [each for each in found if each.key == name]:
                return exact
            reach = {prefix}
        return [each for each in found if each.model.metadata.namespace in reach]

    def resolve(self, name: str, reach: Container[str]) -> Addressee:
        """The one model or adapter that `name` means. An unknown or ambiguous name is refused."""
        found = self.find(name, reach)
        if len(found) == 1:
            return found[0]
        if name == _UNNAMED:
            raise Refusal(400, "model is required; GET /v1/models lists them", param="model")
        if found:
            cause = f"is ambiguous; use one of: {', '.join(self._qualified(each, reach) for each in found)}"
        else:
            known = ", ".join(name for name, _ in itertools.islice(self.listing(reach), 100))
            cause = f"does not exist; known models: {known or 'none'}"
        raise Refusal(404, f"model {name[:253]} {cause}", param="model", code="model_not_found")

    async def addressee(self, name: str, reach: Container[str]) -> Addressee:
        """What a request goes to. It waits while the name is held for another namespace."""
        while True:
            found = self.resolve(name, reach)
            if name == found.key or not any(
                holder != found.model.metadata.namespace and holder in reach and time.monotonic() < until
                for holder, until in self._holds.get(name, {}).items()
            ):
                return found
            await asyncio.sleep(_RETRY_SECONDS)

    def listing(self, reach: Container[str]) -> Iterator[tuple[str, Addressee]]:
        """Each model under its names, followed by its adapters."""
        for key in sorted(key for key in self.models if _may_reach(reach, key)):
            model = self.models[key]
            for adapter in (None, *model.adapter_names) if model.metadata.namespace in reach else ():
                each = Addressee(model, adapter)
                yield from ((name, each) for name in self.names_of(each, reach))

    def names_of(self, addressee: Addressee, reach: Container[str]) -> list[str]:
        """Each of its served names that is unique, or else a name that begins with its namespace."""
        names = [addressee.adapter] if addressee.adapter else addressee.model.served_names
        unique = [name for name in names if self._means(name, addressee, reach)]
        return unique or [self._qualified(addressee, reach)]

    def _qualified(self, addressee: Addressee, reach: Container[str]) -> str:
        short = f"{addressee.model.metadata.namespace}/{addressee.adapter}"
        return short if addressee.adapter and self._means(short, addressee, reach) else addressee.key

    def _means(self, name: str, addressee: Addressee, reach: Container[str]) -> bool:
        return [each.key for each in self.find(name, reach)] == [addressee.key]

    def _rename(
        self, namespace: str, old: set[tuple[str, _Claimant]], new: set[tuple[str, _Claimant]]
    ) -> None:
        for name, claimant in new - old:
            self._claimants[name].add(claimant)
        if not (given_up := old - new):
            return
        now = time.monotonic()
        self._holds = {name: holds for name, holds in self._holds.items() if max(holds.values()) > now}
        for name, claimant in given_up:
            self._holds.setdefault(name, {})[namespace] = now + HOLD_SECONDS
            self._claimants[name].discard(claimant)
            if not self._claimants[name]:
                del self._claimants[name]

    def _notify(self, key: str) -> None:
        if changed := self._changed.pop(key, None):
            changed.set()
        for listener in self._listeners:
            listener(key)


def _may_reach(reach: Container[str], key: str) -> bool:
    return not isinstance(reach, OneModel) or reach.key == key


def _naming(model: ModelDeployment) -> tuple[list[str], list[str]]:
    return model.served_names, model.adapter_names


def _claims(model: ModelDeployment) -> set[tuple[str, _Claimant]]:
    """Each name of the model and of its adapters, with the one that it means."""
    return {(_UNNAMED, (model.key, ""))} | {(name, (model.key, adapter)) for name, adapter in model.spellings}
