"""The nodes of the pool: those that match its selector, and those that are held though they do not."""

import asyncio

from hotseat_engine.contract import Problem
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.runtime.cache import Listener, ObjectCache, key_of
from hotseat_operator.kube.runtime.client import NODES, Object


class PoolNodes:
    """Owns the pool's nodes. It is read like an `ObjectCache`.

    A node that leaves the watch stays until `gpu_access/hold.py` lets it go, since it may be the last.
    """

    def __init__(self, selector: dict[str, str]) -> None:
        self.selector = labels.selector(selector)
        self.matching = ObjectCache(NODES, self._watched, labels=self.selector or None)
        self.objects: dict[str, Object] = {}
        # It says why the pool is held, while it is.
        self.hold: Problem | None = None
        # It is set whenever a node leaves the watch.
        self.departure = asyncio.Event()
        self._listeners: list[Listener] = []

    @property
    def unmatched(self) -> list[str]:
        return sorted(self.objects.keys() - self.matching.objects.keys())

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def put(self, body: Object) -> None:
        """Takes in a later version of a node. One that does not match is held."""
        if key_of(body) in self.matching.objects:
            self.matching.put(body)
        elif body != self.objects.get(key_of(body)):
            self._watched(body, False)

    def let_go(self, name: str) -> None:
        if name in self.objects and name not in self.matching.objects:
            self._notify(self.objects.pop(name), True)

    def set_hold(self, hold: Problem | None) -> bool:
        """Returns whether that is a change."""
        before, self.hold = self.hold, hold
        for body in self.objects.values() if hold != before else ():
            self._notify(body, False)
        return hold != before

    def _watched(self, body: Object, gone: bool) -> None:
        if gone:
            self.departure.set()
        else:
            self.objects[key_of(body)] = body
            self._notify(body, False)

    def _notify(self, body: Object, gone: bool) -> None:
        for listener in self._listeners:
            listener(body, gone)
