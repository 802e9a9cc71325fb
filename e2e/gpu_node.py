"""The node with the stand-in GPUs, as the tests read and change it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from e2e import faults
from e2e.cluster import Cluster
from e2e.standins import gpus

NAME = "n2"


@dataclass(frozen=True)
class GpuNode:
    cluster: Cluster
    name: str = NAME

    @property
    def file(self) -> Path:
        return self.cluster.state / self.name / "gpus" / "gpus.json"

    @property
    def uuids(self) -> list[str]:
        return [gpu["uuid"] for gpu in self.read()["gpus"]]

    def read(self) -> dict[str, Any]:
        return json.loads(self.file.read_text())

    def write(self, description: dict[str, Any]) -> None:
        """Replaces the description, and waits until the node and the cluster are as it says."""
        before = self.read()
        gpus.write(self.file, description)
        if description["stack"] != before["stack"]:
            self._set_up(description["stack"])
        count = str(len(gpus.advertised(description)))
        self.cluster.wait_for(
            lambda: self.cluster.get("node", self.name)["status"]["allocatable"]["nvidia.com/gpu"] == count,
            what=f"{self.name} to offer {count} GPUs",
        )

    def set(self, **entries: Any) -> None:
        self.write(self.read() | entries)

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        description = self.read()
        yield description
        self.write(description)

    @contextmanager
    def changed(self, **entries: Any) -> Iterator[None]:
        before = self.read()
        try:
            self.set(**entries)
            yield
        finally:
            self.write(before)

    def _set_up(self, stack: str) -> None:
        """Does what the GPU Operator does when its policy changes."""
        has_specs = stack in gpus.WITH_CDI
        self.cluster.wait_for(
            lambda: faults.on_node(self.name, "ls", "/run/cdi").count(".json") == 2 * has_specs,
            what="the CDI specs",
        )
        wanted = gpus.STACKS[stack]
        if unwanted := set(gpus.STACKS["cdi"]) - set(wanted):
            self.cluster.kubectl("delete", "runtimeclass", *unwanted, "--ignore-not-found")
        classes = yaml.safe_load(Path(gpus.__file__).with_name("runtime-classes.yaml").read_text())["items"]
        if wanted:
            self.cluster.apply([each for each in classes if each["metadata"]["name"] in wanted])
