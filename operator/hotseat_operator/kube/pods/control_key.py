"""The control key, from which each engine's control token is derived, and the Secrets that keep it.

An engine knows one token for as long as it runs, so an earlier key is kept until its last engine has left.
"""

import asyncio
import base64
import hmac
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.contract import DIGEST_VARIABLE, token_digest
from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.objects.cluster_state import ClusterState
from hotseat_operator.kube.objects.settings import Settings
from hotseat_operator.kube.runtime import events
from hotseat_operator.kube.runtime.cache import key_of
from hotseat_operator.kube.runtime.client import PODS, SECRETS, ApiError, Client, Object

log = logging.getLogger(__name__)

# The chart makes the first empty, so that rendering it again keeps the key. The second has all keys in use.
SECRET, KEYRING = "hotseat-control-key", "hotseat-control-keyring"
_CHECK_SECONDS = 5.0
# A Pod that was made just before a rotation reaches the cache well within this time.
_SETTLE_SECONDS = 60.0
_SHORTEST_KEY = 16


def control_token(key: bytes, pod: str) -> str:
    """Derives the token from the Pod's `namespace/name`, so that one Pod's token opens no other."""
    return hmac.digest(key, pod.encode(), "sha256").hex()


@dataclass(frozen=True)
class Keyring:
    """The key for new engines, and those that earlier engines may have been made with."""

    current: bytes
    earlier: frozenset[bytes] = frozenset()

    def key_for(self, pod: Object) -> bytes | None:
        """Returns the key whose token opens this engine. The Pod holds that token's digest."""
        variables = (each for container in pod["spec"]["containers"] for each in container.get("env", []))
        digest = next((each.get("value") for each in variables if each["name"] == DIGEST_VARIABLE), None)
        keys, name = (self.current, *self.earlier), key_of(pod)
        return next((key for key in keys if token_digest(control_token(key, name)) == digest), None)

    def token_for(self, pod: Object) -> str:
        return control_token(self.key_for(pod) or self.current, key_of(pod))

    def turned_to(self, key: bytes) -> "Keyring":
        return Keyring(key, (self.earlier | {self.current}) - {key})

    def entries(self) -> dict[str, bytes]:
        """Returns the entries of its Secret."""
        earlier = {f"earlier-{index}": key for index, key in enumerate(sorted(self.earlier))}
        return {"format": b"1", "current": self.current} | earlier


class ControlKeys:
    """Owns the leader's keyring. It follows the key's Secret, and restores what is deleted from memory.

    The key is also in the keyring's Secret, so a new leader needs only one of the two.
    """

    def __init__(self, client: Client, settings: Settings, owner: Object, ring: Keyring) -> None:
        self.ring = ring
        self._client = client
        self._settings = settings
        self._owner = owner
        self._settles = time.monotonic() + _SETTLE_SECONDS
        self._last_warning = ""

    @classmethod
    async def load(cls, client: Client, settings: Settings, owner: Object) -> "ControlKeys":
        """Gathers every key that an engine may have, and draws one if there is none."""
        names = (settings.control_key_secret or SECRET, KEYRING, SECRET)
        given, kept, own = [_entries(await client.get(SECRETS, settings.namespace, name)) for name in names]
        earlier = [key for name, key in kept.items() if name.startswith("earlier-")]
        found = list(filter(None, [given.get("key"), kept.get("current"), own.get("key"), *earlier]))
        current = found[0] if found else secrets.token_bytes(32)
        keys = cls(client, settings, owner, Keyring(current, frozenset(found) - {current}))
        await keys.check()
        return keys

    async def end_locked_out(self, state: ClusterState) -> None:
        """Ends the engines whose key is lost. They get no turn, so a drain would stall their requests."""
        why = f"its control key was lost with the Secrets {SECRET} and {KEYRING}, so it is replaced"
        for pod in _engines(state):
            if self.ring.key_for(pod) is None:
                try:
                    if ending := await self._client.delete(PODS, pod, grace_seconds=1):
                        state.pods.put(ending)
                except ApiError as error:
                    log.warning("cannot end Pod %s, whose control key is lost: %s", key_of(pod), error)
                else:
                    await events.record(self._client, pod, "ControlKeyLost", why, warning=True)

    async def keep(self, state: ClusterState, rotated: Callable[[], None]) -> None:
        """Keeps the Secrets whole for ever, and calls `rotated` whenever the key has changed."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            before = self.ring.current
            if self.ring.earlier and time.monotonic() > self._settles:
                used = set(map(self.ring.key_for, _engines(state)))
                self.ring = Keyring(before, self.ring.earlier & used)
            await self.check()
            if self.ring.current != before:
                rotated()

    async def check(self) -> None:
        """A failure is only logged, since the keys in memory serve until the next check."""
        try:
            await self._follow(self._settings.control_key_secret or SECRET)
            if _entries(await self._get(KEYRING)) != self.ring.entries():
                await self._write(KEYRING, self.ring.entries(), {"ownerReferences": [self._owner]})
        except ApiError as error:
            log.warning("cannot keep the control key's Secrets, and will try again: %s", error)

    async def _follow(self, name: str) -> None:
        secret, warning = await self._get(name), ""
        if key := _entries(secret).get("key"):
            if len(key) < _SHORTEST_KEY:
                warning = f"the key in Secret {name} can be guessed. Give it 32 random bytes or more."
            if key != self.ring.current:
                self.ring, self._settles = self.ring.turned_to(key), time.monotonic() + _SETTLE_SECONDS
                await self._record("ControlKeyRotated", "engines are replaced, one at a time on each GPU")
        elif name != SECRET:
            lack = "has no entry named key" if secret else f"is missing from {self._settings.namespace}"
            warning = f"Secret {name} (operator.controlKeySecret) {lack}. The operator keeps the key it has."
        elif secret:
            # The version keeps a key that somebody has just written from being overwritten.
            version = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            await self._write(name, {"key": self.ring.current}, version)
        else:
            # Helm does not know this one, so its owner has to take it along at an uninstall.
            await self._write(name, {"key": self.ring.current}, {"ownerReferences": [self._owner]})
            await self._record("ControlKeyRestored", f"Secret {name} was missing, and is made again")
        if warning and warning != self._last_warning:
            await self._record("ControlKeyUnfit", warning, warning=True)
        self._last_warning = warning

    async def _get(self, name: str) -> Object | None:
        return await self._client.get(SECRETS, self._settings.namespace, name)

    async def _write(self, name: str, entries: dict[str, bytes], metadata: Object) -> None:
        named = {"namespace": self._settings.namespace, "name": name}
        data = {entry: base64.b64encode(value).decode() for entry, value in entries.items()}
        await self._client.apply(SECRETS, {"metadata": named | metadata, "data": data}, labels.FIELD_MANAGER)

    async def _record(self, reason: str, message: str, *, warning: bool = False) -> None:
        """The Event is about the operator's Deployment."""
        about = self._owner | {"metadata": self._owner | {"namespace": self._settings.namespace}}
        await events.record(self._client, about, reason, message, warning=warning)


async def key_in_use(client: Client, namespace: str) -> bytes:
    """Returns the leader's key, or nothing until one has led."""
    return _entries(await client.get(SECRETS, namespace, KEYRING)).get("current", b"")


def _entries(secret: Object | None) -> dict[str, bytes]:
    return {name: base64.b64decode(value or "") for name, value in (secret or {}).get("data", {}).items()}


def _engines(state: ClusterState) -> list[Object]:
    return [pod for pod in state.pods.objects.values() if labels.label(pod, labels.ROLE) == "engine"]
