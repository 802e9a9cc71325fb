"""The node's CDI spec: the one statement of what a container gets with a stand-in GPU."""

import json
from pathlib import Path
from typing import Any

KIND = "nvidia.com/gpu"
SPEC = Path("/run/cdi/nvidia.json")


def write_spec(minors: dict[str, int], gpus_folder: Path, nvidia_smi: Path) -> None:
    """Names each GPU by its UUID, and all of them `all`. Their device files are /dev/null's twins."""

    def device(name: str, numbers: list[int]) -> dict[str, Any]:
        files = [
            {"path": f"/dev/nvidia{number}", "hostPath": "/dev/null", "type": "c", "major": 1, "minor": 3}
            for number in ["ctl", *numbers]
        ]
        return {"name": name, "containerEdits": {"deviceNodes": files}}

    # The folder rather than the file in it, so that a container sees the file replaced.
    mounts = {gpus_folder: "/run/nvidia-standin", nvidia_smi: "/usr/bin/nvidia-smi"}
    spec = {
        "cdiVersion": "0.5.0",
        "kind": KIND,
        "devices": [device("all", [*minors.values()]), *(device(uuid, [minors[uuid]]) for uuid in minors)],
        "containerEdits": {
            "mounts": [
                {"hostPath": str(source), "containerPath": target, "options": ["ro", "bind"]}
                for source, target in mounts.items()
            ]
        },
    }
    draft = SPEC.with_suffix(".draft")
    draft.write_text(json.dumps(spec))
    draft.replace(SPEC)


def inject(config: dict[str, Any], names: list[str]) -> None:
    """Adds the devices, each named as KIND=NAME, to a container's OCI config."""
    spec = json.loads(SPEC.read_text())
    known = {f"{KIND}={device['name']}": device["containerEdits"] for device in spec["devices"]}
    devices = {device["path"]: device for device in config["linux"].get("devices", [])}
    for name in names:
        if name not in known:
            raise LookupError(f"unknown device {name}")
        for file in known[name]["deviceNodes"]:
            devices[file["path"]] = {key: file[key] for key in ("path", "type", "major", "minor")}
    config["linux"]["devices"] = [*devices.values()]

    mounted = {mount["destination"] for mount in config["mounts"]}
    config["mounts"] += [
        {"destination": mount["containerPath"], "source": mount["hostPath"], "options": mount["options"]}
        for mount in spec["containerEdits"]["mounts"]
        if mount["containerPath"] not in mounted
    ]
