"""Two tiny models that do not fit together on n2, under two operators on n1."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil

from e2e import faults, product
from e2e.cluster import Cluster, Manifest
from e2e.product import NAMESPACE, name_of
from tests.models import write_tiny_model
from tests.operator.resources import manifest

CAPACITY = 20 * 2**20


@dataclass
class Pair:
    cluster: Cluster
    home: str
    api: openai.OpenAI

    def say(self, model: str) -> str:
        return product.say(self.api, model)

    def pod(self, model: str) -> Manifest:
        """As it is now, ready or not."""
        (only,) = product.engines(self.cluster, self.home, model)
        return only

    def front(self, model: str) -> psutil.Process:
        return faults.main_process(self.cluster, self.pod(model))

    def ledger(self) -> dict:
        return product.ledger(product.ledger_leases(self.cluster)[0])

    def entry(self, model: str) -> dict:
        entries = self.ledger()["replicas"].items()
        return next(entry for name, entry in entries if name.startswith(f"{self.home}/{model}-"))

    def leader(self) -> Manifest:
        """Once both operators are up."""

        def both_ready() -> bool:
            pods = product.pods_of(self.cluster, "operator")
            return [product.condition(pod, "Ready")["status"] for pod in pods] == ["True", "True"]

        self.cluster.wait_for(both_ready, 180, "two operators")
        return self.cluster.wait_for(lambda: product.leader(self.cluster), what="a leader")

    def replace(self, operator: Manifest) -> None:
        """A new Pod starts at once, where kubelet would pause before each further restart."""
        self.cluster.kubectl("delete", "pod", name_of(operator), "-n", NAMESPACE, "--grace-period=5")


@contextmanager
def pair(cluster: Cluster) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        cluster.models.add("tiny", write_tiny_model(Path(folder), inner=16384))
    ours = {"operator": product.on("n1") | {"replicas": 2}, "gateway": product.on("n1")}
    with (
        product.installed(cluster, product.tiny_pool(cluster, "20Mi", node="n2") | ours),
        cluster.namespace() as home,
    ):
        cluster.give_models(home)
        cluster.apply([manifest(name, home, model="pvc://models/tiny") for name in "ab"])
        cluster.kubectl("wait", "--for=condition=Ready", "hsmd", "--all", "-n", home, "--timeout=300s")
        yield Pair(cluster, home, product.client(cluster))
