"""Chooses among a model's replicas: the most awake, and among those the one that has the prompt cached.

Every gateway puts the replicas in the same order for a conversation, by rendezvous hashing, so they need no
shared state. A replica that comes or goes moves only the conversations that are its own.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator

from hotseat_operator.api.model_deployment import ReplicaStatus
from hotseat_operator.gateway.directory import Addressee
from hotseat_operator.gateway.relay.conversation import Conversation, PromptFields, conversation_of
from hotseat_operator.policy.lifecycle.adapters import adapter_status
from hotseat_operator.policy.lifecycle.status import speed

# A replica is passed over while it has more than this many times its share of the requests, plus a slack.
# That is wider after the first turn, since another replica would have to compute all earlier ones again.
_LOAD_FACTOR, _FIRST_SLACK, _LATER_SLACK = 1.25, 1, 4


class Balancer:
    """Owns the number of requests that each replica has from this gateway, by the replica's URL."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    def ranked(self, addressee: Addressee, prompt: PromptFields | None = None) -> list[str]:
        """The URLs of the replicas that have it, the most awake first.

        Among the first, the conversation of the `prompt` decides. Otherwise the least busy goes first.
        """
        model, adapter = addressee.model, addressee.adapter
        if adapter and adapter_status(model, adapter) is None:
            return []
        replicas = {
            replica.url: replica
            for replica in model.status.replicas
            if replica.url and adapter not in replica.unready_adapters
        }
        urls = sorted(replicas, key=lambda url: (speed(replicas[url].state), self._open[url], url))
        best = [url for url in urls if replicas[url].state == replicas[urls[0]].state]
        if len(best) > 1 and prompt and (conversation := conversation_of(prompt)):
            share = (sum(self._open[url] for url in best) + 1) / len(best)
            bound = _LOAD_FACTOR * share + (_LATER_SLACK if conversation.continued else _FIRST_SLACK)
            best.sort(key=lambda url: (self._open[url] > bound, _affinity(conversation, replicas[url])))
        return best + [url for url in urls if url not in best]

    @contextlib.contextmanager
    def sending_to(self, url: str) -> Iterator[None]:
        self._open[url] += 1
        try:
            yield
        finally:
            self._open[url] -= 1
            if not self._open[url]:
                del self._open[url]


def _affinity(conversation: Conversation, replica: ReplicaStatus) -> bytes:
    return hashlib.sha256(conversation.digest + replica.pod.encode()).digest()
