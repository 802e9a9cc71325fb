"""Chooses among a model's replicas."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from hotseat_operator.gateway.directory import Addressee
from hotseat_operator.policy.lifecycle.adapters import adapter_status
from hotseat_operator.policy.lifecycle.status import speed


class Balancer:
    """Owns the number of requests that each replica has from this gateway, by the replica's URL."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    def ranked(self, addressee: Addressee) -> list[str]:
        """The URLs of the replicas that have it: the most awake first, and among equals the least busy."""
        model, adapter = addressee.model, addressee.adapter
        if adapter and adapter_status(model, adapter) is None:
            return []
        ranked = [
            (speed(replica.state), self._open[replica.url], replica.url)
            for replica in model.status.replicas
            if replica.url and adapter not in replica.unready_adapters
        ]
        return [url for *_, url in sorted(ranked)]

    @contextlib.contextmanager
    def sending_to(self, url: str) -> Iterator[None]:
        self._open[url] += 1
        try:
            yield
        finally:
            self._open[url] -= 1
            if not self._open[url]:
                del self._open[url]
