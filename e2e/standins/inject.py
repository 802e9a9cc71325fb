"""Adds the GPUs that a container asks for to its OCI config.

usage: inject.py RUNTIME RUNC_CREATE_ARGUMENT...

Every RUNTIME heeds the Pod's CDI annotations. Only `nvidia` heeds NVIDIA_VISIBLE_DEVICES.
"""

import json
import sys
from pathlib import Path
from typing import Any

import cdi


def from_annotations(config: dict[str, Any]) -> list[str]:
    annotations = config["annotations"]
    container = annotations.get("io.kubernetes.cri.container-name")  # the Pod's sandbox has none
    return [
        name
        for key, names in annotations.items()
        if container and (key.startswith("cdi.k8s.io/") or key == f"nvidia.cdi.k8s.io/container.{container}")
        for name in names.split(",")
    ]


def from_environment(config: dict[str, Any]) -> list[str]:
    environment = dict(entry.split("=", 1) for entry in config["process"].get("env", []))
    visible = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    return [] if visible in ("", "void", "none") else [f"{cdi.KIND}={name}" for name in visible.split(",")]


def option(name: str) -> Path:
    return Path(sys.argv[sys.argv.index(name) + 1])


def main() -> None:
    file = option("--bundle") / "config.json"
    config = json.loads(file.read_text())
    names = from_annotations(config) + (from_environment(config) if sys.argv[1] == "nvidia" else [])
    if not names:
        return
    try:
        cdi.inject(config, names)
    except LookupError as error:
        # containerd takes the reason for a failed start from runc's log.
        with option("--log").open("a") as log:
            print(json.dumps({"level": "error", "msg": f"stand-in NVIDIA runtime: {error}"}), file=log)
        sys.exit(1)
    file.write_text(json.dumps(config))


if __name__ == "__main__":
    main()
