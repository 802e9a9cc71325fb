#!/usr/bin/env python3
"""`hotseat-engine` in the stand-in image: an engine that is given a stand-in GPU computes on the CPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ENGINE = "/opt/hotseat/bin/hotseat-engine"
NODE = Path("/run/nvidia-standin/gpus.json")
UUID = re.compile(r"GPU-[0-9a-f-]+")


def injected_gpus() -> dict[str, str]:
    """Each injected GPU's memory in MiB, by UUID."""
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return {}
    return dict(row.split(", ") for row in rows)


def on_the_cpu(arguments: list[str]) -> list[str]:
    devices = [
        position
        for position, argument in enumerate(arguments)
        if argument.startswith("--device=") or arguments[position - 1] == "--device"
    ]
    wanted = [uuid for position in devices for uuid in UUID.findall(arguments[position])]
    if arguments[:1] != ["serve"] or not wanted:
        return arguments
    if not (memory := injected_gpus()):
        # The engine finds that out by itself, and says so.
        return arguments
    if set(memory) != set(wanted):
        sys.exit(f"the engine asks for {', '.join(wanted)}, but was given {', '.join(memory)}")
    for uuid in wanted:
        print(f"stand-in GPU {uuid}", flush=True)
    context = json.loads(NODE.read_text())["contextMiB"]
    return [
        UUID.sub(lambda uuid: f"cpu:{memory[uuid[0]]}Mi", argument) if position in devices else argument
        for position, argument in enumerate(arguments)
    ] + ([f"--resident-overhead={context}Mi"] if context else [])


if __name__ == "__main__":
    os.execv(ENGINE, [ENGINE, *on_the_cpu(sys.argv[1:])])
