"""Adds the GPUs that a container asks for to its OCI config, by the rules of NVIDIA's container toolkit 1.20.

usage: inject.py HANDLER RUNC_CREATE_ARGUMENT...

HANDLER is the path of the link that containerd ran, in the node's folder. The node's `stack` says what the
toolkit does. The errors are those that users of the real one see.
"""

import json
import sys
from pathlib import Path
from typing import Any

import cdi

Config = dict[str, Any]

_MODIFYING = "could not apply required modification to OCI specification: error modifying OCI spec"
_VOLUME_MOUNTS = "/var/run/nvidia-container-devices/"


class Refusal(Exception):
    """The container does not start."""


def nri_plugin(config: Config, node: dict[str, Any]) -> list[cdi.Edits]:
    """It reads an annotation on the Pod. Outside its namespaces it skips management devices, in silence."""
    annotations = config["annotations"]
    if not (container := annotations.get("io.kubernetes.cri.container-name")):  # the Pod's sandbox has none
        return []
    keys = (f"nvidia.cdi.k8s.io/container.{container}", "nvidia.cdi.k8s.io/pod", "nvidia.cdi.k8s.io")
    names = next((annotations[key] for key in keys if key in annotations), "")
    allowed = annotations["io.kubernetes.cri.sandbox-namespace"] in node["managementNamespaces"]
    if not names or (cdi.MANAGEMENT_KIND in names and not allowed):
        return []
    try:
        return cdi.resolve(names.split(","))
    except LookupError as error:
        raise Refusal(f"CDI device injection failed: {error}") from None


def requested(config: Config, node: dict[str, Any]) -> list[str]:
    """The devices that the container asks NVIDIA's runtime for."""
    mounted = [each["destination"] for each in config["mounts"] if each.get("source") == "/dev/null"]
    by_mount = [path.removeprefix(_VOLUME_MOUNTS) for path in mounted if path.startswith(_VOLUME_MOUNTS)]
    if by_mount and node["stack"] == "bottlerocket":
        return by_mount
    environment = dict(entry.split("=", 1) for entry in config["process"].get("env", []))
    visible = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    privileged = "CAP_SYS_ADMIN" in config["process"].get("capabilities", {}).get("bounding", [])
    if visible in ("", "void") or (node["stack"] == "bottlerocket" and not privileged):
        return []
    return visible.split(",")


def nvidia_runtime(config: Config, node: dict[str, Any], folder: Path) -> list[cdi.Edits]:
    """With CDI off its mode is `auto`, which still takes the way of CDI if every name is qualified."""
    if not (names := requested(config, node)):
        return []
    if node["stack"] == "cdi" or all("=" in name for name in names):
        try:
            return cdi.resolve([name if "=" in name else f"{cdi.MANAGEMENT_KIND}={name}" for name in names])
        except LookupError as error:
            raise Refusal(f"{_MODIFYING}: failed to inject CDI devices: {error}") from None
    known = {"none": [], "all": [gpu["minor"] for gpu in node["gpus"]]}
    for index, gpu in enumerate(node["gpus"]):
        known |= {gpu["uuid"]: [gpu["minor"]], str(index): [gpu["minor"]]}
    for name in (name for name in names if name not in known):
        raise Refusal(
            "error running hook: exit status 1, stdout: , stderr: Auto-detected mode as 'legacy'\n"
            f"nvidia-container-cli: device error: {name}: unknown device"
        )
    return [cdi.edits_for([minor for name in names for minor in known[name]], folder)]


def option(name: str) -> Path:
    return Path(sys.argv[sys.argv.index(name) + 1])


def main() -> None:
    handler, file = Path(sys.argv[1]), option("--bundle") / "config.json"
    folder, config = handler.parents[1], json.loads(file.read_text())
    node = json.loads((folder / "gpus" / "gpus.json").read_text())
    try:
        if node["stack"] == "nri":
            edits = nri_plugin(config, node)
        elif handler.name in ("nvidia", "nvidia-cdi") or node["stack"] == "bottlerocket":
            edits = nvidia_runtime(config, node, folder)
        else:
            edits = []
    except Refusal as refusal:
        # containerd takes the reason for a failed start from runc's log.
        with option("--log").open("a") as log:
            print(json.dumps({"level": "error", "msg": str(refusal)}), file=log)
        sys.exit(1)
    for each in edits:
        cdi.apply(config, each)
    file.write_text(json.dumps(config))


if __name__ == "__main__":
    main()
