"""The secret with which gateways vouch for a request's key. The operator keeps it, and gateways read it.

It gives no access. While a gateway has another than the operator, engines count its requests as one key's.
"""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable

from hotseat_operator.kube.objects import labels
from hotseat_operator.kube.runtime.client import SECRETS, ApiError, Client, Object

log = logging.getLogger(__name__)

SECRET = "hotseat-gateway-key"
_CHECK_SECONDS, _RETRY_SECONDS = 30.0, 2.0


class GatewayKey:
    """Owns the key as it was last read, which is None at first."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.key: bytes | None = None
        self._client = client
        self._namespace = namespace

    async def follow(self) -> None:
        """A gateway's side, until cancelled."""
        while True:
            try:
                self.key = await self._read() or self.key
            except ApiError as error:
                log.warning("cannot read the Secret %s, and will try again: %s", SECRET, error)
            await asyncio.sleep(_CHECK_SECONDS if self.key else _RETRY_SECONDS)

    async def keep(self, owner: Object, announce: Callable[[bytes], None]) -> None:
        """The operator's side, until cancelled. It draws the key, and restores it if it is deleted."""
        while True:
            try:
                self.key = await self._read() or await self._write(self.key or secrets.token_bytes(32), owner)
                announce(self.key)
            except ApiError as error:
                log.warning("cannot keep the Secret %s, and will try again: %s", SECRET, error)
            await asyncio.sleep(_CHECK_SECONDS if self.key else _RETRY_SECONDS)

    async def _read(self) -> bytes:
        secret = await self._client.get(SECRETS, self._namespace, SECRET) or {}
        return base64.b64decode(secret.get("data", {}).get("key") or "")

    async def _write(self, key: bytes, owner: Object) -> bytes:
        metadata = {"namespace": self._namespace, "name": SECRET, "ownerReferences": [owner]}
        body = {"metadata": metadata, "data": {"key": base64.b64encode(key).decode()}}
        await self._client.apply(SECRETS, body, labels.FIELD_MANAGER)
        return key
