"""The folder of models that every node has, and the volume that brings it to a namespace."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

CLAIM = "models"
HUB_OWNER = "HuggingFaceTB"


@dataclass(frozen=True)
class ModelVolume:
    node_path: str | None  # where the nodes see it; None where models come from the hub
    folder: Path | None  # where this machine sees it; None on an outside cluster

    def ref(self, model: str) -> str:
        return f"hf://{HUB_OWNER}/{model}" if self.node_path is None else f"pvc://{CLAIM}/{model}"

    def add(self, model: str, source: Path) -> str:
        """Copies a folder into the volume, readable by any UID, and returns its path on the nodes."""
        if self.folder is None:
            pytest.skip("only the harness's own cluster can be given more models")
        target = self.folder / model
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        for path in [target, *target.rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o644)
        return f"{self.node_path}/{model}"

    def manifests(self, namespace: dict[str, Any]) -> list[dict[str, Any]]:
        """A PersistentVolume that ends with the Namespace object given, and its claim."""
        name, uid = namespace["metadata"]["name"], namespace["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Namespace", "name": name, "uid": uid}
        terms = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        size = {"storage": "10Gi"}
        volume = {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": f"models-{uid}", "ownerReferences": [owner]},
            "spec": terms
            | {
                "capacity": size,
                "claimRef": {"namespace": name, "name": CLAIM},
                "hostPath": {"path": self.node_path, "type": "Directory"},
            },
        }
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": CLAIM},
            "spec": terms | {"volumeName": f"models-{uid}", "resources": {"requests": size}},
        }
        return [volume, claim]
