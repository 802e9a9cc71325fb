"""A local copy of one kind of object, fed by watches, by whole listings, and by our own writes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from hotseat_operator.kube.runtime.client import Client, Kind, Object

# A deleted object is remembered for longer than any older version of it can be in transit.
_TOMBSTONE_SECONDS = 600


# It is called with each object that has changed, and with whether that is gone.
Listener = Callable[[Object, bool], None]


def key_of(body: Object) -> str:
    metadata = body["metadata"]
    return (
        f"{metadata['namespace']}/{metadata['name']}" if metadata.get("namespace") else str(metadata["name"])
    )


def _version(body: Object) -> int:
    return int(body["metadata"]["resourceVersion"])


class ObjectCache:
    """Owns the latest known version of each object of one kind, like the store of a client-go informer.

    Watches, listings and our own writes race, so it takes versions in any order and keeps the latest.
    `watch.py` feeds it.
    """

    def __init__(
        self,
        kind: Kind,
        listener: Listener | None = None,
        *,
        labels: str | None = None,
        namespaces: Iterable[str] = (),
        group_by: Callable[[Object], str] = lambda body: "",
    ) -> None:
        self.kind = kind
        self.labels = labels
        # If it is empty, all namespaces are watched.
        self.namespaces = tuple(sorted(set(namespaces)))
        self.objects: dict[str, Object] = {}
        self._listeners = [listener] if listener else []
        self._group_by = group_by
        self._groups: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        # By UID, a deleted object's last version and when it went. One that only lost a label can return.
        self._deleted: dict[str, tuple[int, float]] = {}
        # For each watch, an object whose change it has yet to deliver, and since when that has been known.
        self._awaiting_event: dict[str, tuple[str, float]] = {}

    def subscribe(self, listener: Listener) -> None:
        """Listeners are called in the order in which they subscribed."""
        self._listeners.append(listener)

    @property
    def stale_for(self) -> float:
        """For how many seconds a watch has said nothing, although it is known to have news."""
        since = [when for key, when in self._awaiting_event.values() if key in self.objects]
        return time.monotonic() - min(since) if since else 0.0

    def watched(self, body: Object, *, gone: bool) -> None:
        (self.remove if gone else self.put)(body)
        self._awaiting_event.pop(self._watch_of(body), None)

    def group(self, name: str) -> list[Object]:
        """Returns the objects for which `group_by` gives this name, oldest first."""
        members = self._groups.get(name, {}).values()
        return sorted(members, key=lambda body: (body["metadata"]["creationTimestamp"], key_of(body)))

    def put(self, body: Object) -> None:
        if stored := self.store(body):
            self._notify(stored, False)

    def store(self, body: Object) -> Object | None:
        """Works like `put`, but calls no listener. Returns None if this version or a later one is known."""
        key, uid = key_of(body), body["metadata"]["uid"]
        known = self.objects.get(key)
        if self._deleted.get(uid, (0,))[0] >= _version(body) or (known and _version(known) >= _version(body)):
            return None
        if known and known["metadata"]["uid"] != uid:
            self.remove(known, _version(body))
        self._forget(key)
        earlier, _ = self._awaiting_event.get(watch := self._watch_of(body), ("", 0.0))
        if earlier != key and earlier not in self.objects:
            self._awaiting_event[watch] = (key, time.monotonic())
        # kopf adds these to what it lists, and a plain listing lacks them.
        body = {"apiVersion": self.kind.api_version, "kind": self.kind.name} | body
        body["metadata"] = {
            name: value for name, value in body["metadata"].items() if name != "managedFields"
        }
        self.objects[key] = self._groups[self._group_by(body)][key] = body
        return body

    def remove(self, body: Object, as_of: int = 0) -> None:
        key, uid = key_of(body), body["metadata"]["uid"]
        version, known = max(_version(body), as_of, self._deleted.get(uid, (0,))[0]), self.objects.get(key)
        self._deleted[uid] = (version, time.monotonic())
        if known and known["metadata"]["uid"] == uid and _version(known) <= version:
            self._forget(key)
            self._notify(body, True)

    async def refresh(self, client: Client) -> None:
        """Lists everything again, since a watch that has restarted misses what was deleted meanwhile."""
        for namespace in self.namespaces or [None]:
            listing = await client.list(self.kind, namespace=namespace, labels=self.labels)
            listed = {key_of(body) for body in listing["items"]}
            for key, known in list(self.objects.items()):
                covered = namespace in (None, known["metadata"].get("namespace"))
                if covered and key not in listed and _version(known) <= _version(listing):
                    self.remove(known, _version(listing))
            for body in listing["items"]:
                self.put(body)
        horizon = time.monotonic() - _TOMBSTONE_SECONDS
        self._deleted = {uid: last for uid, last in self._deleted.items() if last[1] > horizon}

    def _notify(self, body: Object, gone: bool) -> None:
        for listener in self._listeners:
            listener(body, gone)

    def _watch_of(self, body: Object) -> str:
        return body["metadata"]["namespace"] if self.namespaces else ""

    def _forget(self, key: str) -> None:
        if body := self.objects.pop(key, None):
            group = self._group_by(body)
            del self._groups[group][key]
            if not self._groups[group]:
                del self._groups[group]
