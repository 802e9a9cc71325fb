"""How a gateway tells the operator that it holds a request for a model at zero.

It adds an annotation to one Lease, which is all that it may write in the cluster. The operator wakes the
model, and removes the annotation. One that is written while no operator leads waits there for the next.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from hotseat_operator.api.fields import GROUP
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.runtime.cache import ObjectCache
from hotseat_operator.kube.runtime.client import LEASES, ApiError, Client, Object
from hotseat_operator.policy.lifecycle.inputs import digest

log = logging.getLogger(__name__)

NAME = "hotseat-wakes"
_PREFIX = f"wake.{GROUP}/"
# A gateway asks again after this long, in case a leader has ended between reading and acting.
_REPEAT_SECONDS = 3.0
_RETRY_SECONDS = 1.0


def _lease(namespace: str, annotations: Mapping[str, str | None]) -> Object:
    metadata = {"namespace": namespace, "name": NAME, "labels": {labels.ROLE: "wakes"}}
    return {"metadata": metadata | {"annotations": dict(annotations)}}


class WakeSender:
    """A gateway's side. It owns the models that it has yet to ask for, and when it last asked for each."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._asked: dict[str, float] = {}
        self._pending: set[str] = set()
        self._any_pending = asyncio.Event()

    def wake(self, key: str) -> None:
        if key not in self._asked or time.monotonic() > self._asked[key] + _REPEAT_SECONDS:
            self._asked[key] = time.monotonic()
            self._pending.add(key)
            self._any_pending.set()

    async def run(self) -> None:
        """One write carries all the models that were asked for during the last."""
        while True:
            await self._any_pending.wait()
            self._any_pending.clear()
            keys, self._pending = self._pending, set()
            try:
                entries = {_PREFIX + digest(key): key for key in keys}
                await self._client.merge(LEASES, _lease(self._namespace, entries))
            except ApiError as error:
                log.warning("cannot ask the operator to wake %s: %s", min(keys), error)
                await asyncio.sleep(_RETRY_SECONDS)
                # The requests that are still held ask again.
                self._asked.clear()
            horizon = time.monotonic() - _REPEAT_SECONDS
            self._asked = {key: when for key, when in self._asked.items() if when > horizon}


async def receive_wakes(
    client: Client, leases: ObjectCache, namespace: str, owner: Object, wake: Callable[[str], None]
) -> None:
    """The operator's side, until cancelled. It also makes the Lease, whenever that is missing."""
    changed = asyncio.Event()
    leases.subscribe(lambda lease, gone: changed.set() if lease["metadata"]["name"] == NAME else None)
    while True:
        changed.clear()
        lease = leases.objects.get(f"{namespace}/{NAME}")
        annotations = lease["metadata"].get("annotations", {}) if lease else {}
        entries = {name: key for name, key in annotations.items() if name.startswith(_PREFIX)}
        for key in entries.values():
            wake(key)
        try:
            if lease is None:
                fresh = {"metadata": _lease(namespace, {})["metadata"] | {"ownerReferences": [owner]}}
                leases.put(await client.apply(LEASES, fresh, labels.FIELD_MANAGER))
            elif entries:
                leases.put(await client.merge(LEASES, _lease(namespace, dict.fromkeys(entries))))
            await changed.wait()
        except ApiError as error:
            log.warning("cannot write the Lease %s, and will try again: %s", NAME, error)
            await asyncio.sleep(_RETRY_SECONDS)
