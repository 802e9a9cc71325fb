"""Which of the operator's replicas leads: the one that holds the leader Lease.

The ledgers are safe without it, since each write is a compare-and-swap. It keeps two operators from
starting the same Pods, and from taking a GPU from each other in turns.

The client's own `leaderelection` compares wall clocks, and kopf's peering is not a lock, so neither is used.
"""

import asyncio
import contextlib
import logging
import math
import time
from datetime import UTC, datetime

from hotseat_operator.arbiter.arbiter import Deposed
from hotseat_operator.kube.runtime.client import LEASES, ApiError, Client, Object, lease_time

log = logging.getLogger(__name__)

LEASE = "hotseat-operator"
NO_LEADER = "no operator leads, so statuses are out of date, no model is woken, and no replica is replaced"
# A standby takes over when it has seen no renewal for the duration. The leader gives up well before.
_DURATION_SECONDS, _DEADLINE_SECONDS = 14, 10.0
_RENEW_SECONDS, _LOOK_SECONDS, _ANSWER_SECONDS = 2.0, 0.5, 4.0


async def leader(client: Client, namespace: str, *, trust_clock: bool = False) -> str | None:
    """Returns the operator that leads, once it has been seen to renew its Lease.

    With `trust_clock`, a renewal that is recent by this machine's clock will do, and so will a free Lease.
    """
    first = await client.get(LEASES, namespace, LEASE)
    if trust_clock:
        if not first or not (holder := first["spec"].get("holderIdentity")):
            return None
        age = datetime.now(UTC) - datetime.fromisoformat(first["spec"]["renewTime"])
        if abs(age.total_seconds()) < _DURATION_SECONDS:
            return str(holder)
    for _ in range(int(3 * _RENEW_SECONDS / _LOOK_SECONDS)):
        await asyncio.sleep(_LOOK_SECONDS)
        lease = await client.get(LEASES, namespace, LEASE)
        if lease and lease != first and (holder := lease["spec"].get("holderIdentity")):
            return str(holder)
    return None


class LeaderWatch:
    """Tells a gateway whether the statuses that it shows are being kept."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.warning: str | None = None
        self._client = client
        self._namespace = namespace

    async def run(self) -> None:
        while True:
            try:
                leads = await leader(self._client, self._namespace, trust_clock=True)
                self.warning = None if leads else f"{NO_LEADER}."
            except ApiError:
                self.warning = "the gateway cannot read from the API server, so statuses may be out of date."
            await asyncio.sleep(_RENEW_SECONDS if self.warning else _DEADLINE_SECONDS)


class Election:
    """Owns this process's claim on the leader Lease.

    `identity` is the Pod's name. It may take a Lease in that name at once, since the container that held it
    has ended.
    """

    def __init__(self, client: Client, namespace: str, identity: str, owner: Object) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._owner = owner
        # When the last renewal that landed was sent.
        self._renewed = -math.inf
        # The holder's latest renewal, and when that was first seen. No two clocks are compared.
        self._seen: tuple[object, float] = (None, -math.inf)

    def leads(self) -> bool:
        return time.monotonic() < self._renewed + _DEADLINE_SECONDS

    async def win(self) -> None:
        while not await self._claim():
            await asyncio.sleep(_LOOK_SECONDS)
        log.info("%s leads", self._identity)

    async def keep(self) -> None:
        """Runs until cancelled, or raises `Deposed`."""
        while self.leads():
            await asyncio.sleep(_RENEW_SECONDS if await self._claim(renewing=True) else _LOOK_SECONDS)
        raise Deposed(f"{self._identity} could not keep the Lease {LEASE}, and no longer leads")

    async def resign(self) -> None:
        """Frees the Lease, so that a standby can lead at once."""
        self._renewed = -math.inf
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                lease = await self._client.get(LEASES, self._namespace, LEASE)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._update(lease, {"holderIdentity": None})

    async def _claim(self, *, renewing: bool = False) -> bool:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                lease = await self._client.get(LEASES, self._namespace, LEASE)
                holder = lease["spec"].get("holderIdentity") if lease else None
                if renewing and holder not in (None, self._identity):
                    self._renewed = -math.inf
                if not (self.leads() if renewing else self._is_free(lease, holder)):
                    return False
                await self._write(lease, holder)
        except (ApiError, TimeoutError) as error:
            log.warning("cannot claim the Lease %s, and will try again: %s", LEASE, str(error) or "timed out")
            return False
        self._renewed = began
        return True

    def _is_free(self, lease: Object | None, holder: str | None) -> bool:
        """A Lease that was deleted under its holder runs out as if it were still there."""
        if lease and holder in (None, self._identity):
            return True
        if lease and (renewal := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = (renewal, time.monotonic())
        return time.monotonic() > self._seen[1] + _DURATION_SECONDS

    async def _write(self, lease: Object | None, holder: str | None) -> None:
        now = lease_time()
        spec: Object = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": now,
        }
        if lease is None:
            metadata = {"namespace": self._namespace, "name": LEASE, "ownerReferences": [self._owner]}
            await self._client.create(LEASES, {"metadata": metadata, "spec": spec | {"acquireTime": now}})
            return
        if holder != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": lease["spec"].get("leaseTransitions", 0) + 1}
        await self._update(lease, spec)

    async def _update(self, lease: Object, spec: Object) -> None:
        metadata = {name: lease["metadata"][name] for name in ("namespace", "name", "resourceVersion")}
        await self._client.merge(LEASES, {"metadata": metadata, "spec": spec})
