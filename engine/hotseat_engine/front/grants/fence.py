"""The engine's half of the hand-over protocol: it decides which grants count. It does no I/O."""

import secrets

from hotseat_engine.contract import Attach, Grant, Holding


class Fence:
    """Keeps late, repeated and misaddressed grants from taking effect.

    It owns the front's incarnation and, for each GPU, the ledger's name and the latest epoch and grant. It
    starts with no grant, and takes only grants for its incarnation, in rising epochs. The other half of the
    protocol is the operator's `arbiter/ledger.py`.
    """

    def __init__(self, gpus: int = 1) -> None:
        self._gpus = gpus
        self.incarnation = secrets.token_hex(8)
        self._ledgers: dict[str, str] = {}
        self._epochs: dict[str, int] = {}
        self._grants: dict[str, int] = {}

    @property
    def grant(self) -> int:
        """What the replica may hold on each GPU. Ranks are alike, so the smallest grant counts for all."""
        return min(self._grants.values()) if len(self._grants) >= self._gpus else 0

    def attach(self, order: Attach) -> None:
        """Starts a new incarnation if the ledgers differ, so that grants from the old ones stop counting.

        A new ledger starts its epochs afresh. The grant itself stays, and an awake model goes on serving.
        """
        if order.ledgers != self._ledgers:
            self.incarnation = secrets.token_hex(8)
            self._ledgers = dict(order.ledgers)
            self._epochs = dict.fromkeys(order.ledgers, 0)
            self._grants = {gpu: self._grants.get(gpu, 0) for gpu in order.ledgers}

    def accept(self, grant: Grant) -> None:
        if grant.incarnation == self.incarnation and grant.epoch > self._epochs.get(grant.gpu, grant.epoch):
            self._epochs[grant.gpu] = grant.epoch
            self._grants[grant.gpu] = grant.bytes

    def holdings(self, held: int) -> dict[str, Holding]:
        """The account of each GPU. `held` is the workers' memory, with any that they were told to map."""
        return {
            gpu: Holding(ledger, self._epochs[gpu], self._grants[gpu], max(self._grants[gpu], held))
            for gpu, ledger in self._ledgers.items()
        }
