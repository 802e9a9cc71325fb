"""What the operator knows of how each node gives a Pod its GPU."""

from collections.abc import Collection, Hashable, Mapping

from hotseat_engine.contract import Problem
from hotseat_operator.api.shared_gpu import Injection
from hotseat_operator.kube.gpu_access.injection import candidates, runtime_class
from hotseat_operator.kube.objects.settings import GpuSettings
from hotseat_operator.kube.runtime.client import Object


class Injections:
    """Owns the runtime class, and each node's way of injection or why it has none.

    Under `gpu.injection: auto`, `detection.py` fills it, and the SharedGPUs keep the findings for the next
    leader. Under any other value, the one way that the value names is taken on trust.
    """

    def __init__(self, settings: GpuSettings) -> None:
        self._settings = settings
        self.detects = settings.injection == "auto"
        # The class of every Pod that gets a GPU, or "" for none.
        self.runtime_class = runtime_class(settings, {}, [])
        # For each node on which no way works, why.
        self.failures: dict[str, Problem] = {}
        self._found: dict[str, Injection | None] = {}
        self._doubted: set[str] = set()
        self._evidence: dict[str, set[Hashable]] = {}

    @property
    def candidates(self) -> list[Injection]:
        return candidates(self._settings, self.runtime_class)

    def choose_runtime_class(self, classes: Mapping[str, Object], nodes: Collection[Object]) -> bool:
        """Chooses the class again. Returns whether it has changed."""
        before, self.runtime_class = self.runtime_class, runtime_class(self._settings, classes, nodes)
        return self.runtime_class != before

    def on(self, node: str) -> Injection | None:
        """Returns None until a probe has found a way with the present runtime class."""
        if not self.detects:
            return self.candidates[0]
        found = self._found.get(node)
        return found if found and found.runtime_class_name == self.runtime_class else None

    def needs_probe(self, node: str) -> bool:
        return self.on(node) is None or node in self._doubted

    def recall(self, node: str, stored: Injection | None) -> None:
        """Takes in an earlier leader's finding, unless this one has made its own."""
        if stored:
            self._found.setdefault(node, stored)

    def record(self, node: str, found: Injection | Problem) -> None:
        self._doubted.discard(node)
        if isinstance(found, Problem):
            self._found[node], self.failures[node] = None, found
        else:
            self._found[node] = found
            self.failures.pop(node, None)

    def doubt(self, node: str, evidence: Hashable) -> bool:
        """Notes that an engine did not get its GPU. Returns whether the node is to be probed again."""
        seen = self._evidence.setdefault(node, set())
        if not self.detects or evidence in seen:
            return False
        seen.add(evidence)
        self._doubted.add(node)
        return True

    def forget(self, node: str) -> None:
        for known in (self._found, self.failures, self._evidence):
            known.pop(node, None)
        self._doubted.discard(node)
