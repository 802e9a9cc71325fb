"""Keeps the OCI layout of the built images small, and streams to a node only the layers that it lacks."""

import argparse
import json
import sys
import tarfile
from pathlib import Path

NAME = "org.opencontainers.image.ref.name"


def blob_path(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def contents(layout: Path) -> tuple[set[str], set[str]]:
    """The digests that the index reaches: of manifests and configs, and of layers."""
    metadata, layers = set(), set()
    for entry in json.loads((layout / "index.json").read_text())["manifests"]:
        manifest = json.loads((layout / blob_path(entry["digest"])).read_text())
        metadata |= {entry["digest"], manifest["config"]["digest"]}
        layers |= {layer["digest"] for layer in manifest["layers"]}
    return metadata, layers


def prune(layout: Path) -> None:
    """Drops the images that lost their names to newer builds, and their blobs."""
    index = json.loads((layout / "index.json").read_text())
    index["manifests"] = [entry for entry in index["manifests"] if NAME in entry.get("annotations", {})]
    (layout / "index.json").write_text(json.dumps(index))
    metadata, layers = contents(layout)
    kept = {layout / blob_path(digest) for digest in metadata | layers}
    for blob in set(layout.glob("blobs/*/*")) - kept:
        blob.unlink()


def archive(layout: Path, held: set[str]) -> None:
    """Writes the layout to standard output as a tar file, without the layers in `held`."""
    metadata, layers = contents(layout)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar:
        for name in ["oci-layout", "index.json", *map(blob_path, metadata | (layers - held))]:
            tar.add(layout / name, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prune", "archive"])
    parser.add_argument("layout", type=Path)
    parser.add_argument("held", nargs="*", help="digests to leave out of the archive")
    arguments = parser.parse_args()
    if arguments.action == "prune":
        prune(arguments.layout)
    else:
        archive(arguments.layout, set(arguments.held))
