"""The node's CDI specs, as NVIDIA's software writes them: two kinds, and `all` under only one.

The container toolkit writes `management.nvidia.com/gpu`, whose one device is `all`. The device plug-in writes
`k8s.device-plugin.nvidia.com/gpu`, with a device for each UUID. With CDI off, neither spec exists.
"""

import json
from pathlib import Path
from typing import Any

MANAGEMENT_KIND = "management.nvidia.com/gpu"
DEVICE_KIND = "k8s.device-plugin.nvidia.com/gpu"
SPECS = Path("/run/cdi")

Edits = dict[str, Any]


def edits_for(minors: list[int], folder: Path) -> Edits:
    """What a container gets with these GPUs. `folder` is the node's. Device files act as /dev/null."""
    # The folder rather than the file in it, so that a container sees the file replaced.
    mounts = {folder / "gpus": "/run/nvidia-standin", folder / "nvidia-smi": "/usr/bin/nvidia-smi"}
    return {
        "deviceNodes": [
            {"path": f"/dev/nvidia{number}", "hostPath": "/dev/null", "type": "c", "major": 1, "minor": 3}
            for number in ["ctl", *minors]
        ],
        "mounts": [
            {"hostPath": str(source), "containerPath": target, "options": ["ro", "bind"]}
            for source, target in mounts.items()
        ],
    }


def write_specs(minors: dict[str, int] | None, folder: Path) -> None:
    """`minors` has each device of the plug-in by its UUID. None removes the specs."""
    devices = {
        MANAGEMENT_KIND: {"all": sorted(set((minors or {}).values()))},
        DEVICE_KIND: {uuid: [minor] for uuid, minor in (minors or {}).items()},
    }
    for kind, named in devices.items():
        file = SPECS / f"{kind.replace('/', '-')}.json"
        if minors is None:
            file.unlink(missing_ok=True)
            continue
        spec = {
            "cdiVersion": "0.5.0",
            "kind": kind,
            "devices": [
                {"name": name, "containerEdits": edits_for(own, folder)} for name, own in named.items()
            ],
            # Otherwise NVIDIA's runtime would go on to inject what the image's own variable asks for.
            "containerEdits": {"env": ["NVIDIA_VISIBLE_DEVICES=void"]},
        }
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(spec))
        draft.replace(file)


def resolve(names: list[str]) -> list[Edits]:
    """The edits for these devices, each named as KIND=NAME."""
    known = {
        f"{spec['kind']}={device['name']}": [spec["containerEdits"], device["containerEdits"]]
        for spec in (json.loads(file.read_text()) for file in SPECS.glob("*.json"))
        for device in spec["devices"]
    }
    if unknown := [name for name in names if name not in known]:
        raise LookupError(f"unresolvable CDI devices {', '.join(unknown)}")
    return [edits for name in names for edits in known[name]]


def apply(config: dict[str, Any], edits: Edits) -> None:
    """Changes a container's OCI config."""
    devices = {device["path"]: device for device in config["linux"].get("devices", [])}
    for file in edits.get("deviceNodes", []):
        devices[file["path"]] = {key: file[key] for key in ("path", "type", "major", "minor")}
    config["linux"]["devices"] = [*devices.values()]
    mounted = {mount["destination"] for mount in config["mounts"]}
    config["mounts"] += [
        {"destination": mount["containerPath"], "source": mount["hostPath"], "options": mount["options"]}
        for mount in edits.get("mounts", [])
        if mount["containerPath"] not in mounted
    ]
    variables = {entry.partition("=")[0]: entry for entry in config["process"]["env"] + edits.get("env", [])}
    config["process"]["env"] = [*variables.values()]
