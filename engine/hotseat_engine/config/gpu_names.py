"""Finds a named GPU among those that CUDA shows, or says what to check."""

import re

from hotseat_engine.contract import GPU_NOT_FOUND
from hotseat_engine.errors import Unservable


def gpu_index(name: str, uuids: list[str], fault: str | None) -> int:
    """The index of `name`, which is `cuda:N` or a UUID. `fault` says why CUDA did not start, if so."""
    seen = f"CUDA does not start ({fault})" if fault else f"the engine sees {', '.join(uuids) or 'no GPU'}"
    if fault and re.search(r"INSUFFICIENT_DRIVER|driver on your system is too old", fault):
        raise Unservable(GPU_NOT_FOUND, f"{seen}. This build of torch needs a newer NVIDIA driver.")
    if numbered := re.fullmatch(r"cuda:([0-9]+)", name):
        if int(numbered[1]) < len(uuids):
            return int(numbered[1])
        raise Unservable(
            GPU_NOT_FOUND, f"there is no {name}: {seen}. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    for index, uuid in enumerate(uuids):
        if uuid.lower() == name.lower():
            return index
    raise Unservable(
        GPU_NOT_FOUND,
        f"{name} is not here: {seen}. In a cluster, run `hotseat doctor`, which says what to change. If you "
        "have set the chart's gpu.injection, gpu.runtimeClassName or gpu.cdi, try their defaults. Elsewhere, "
        "check CUDA_VISIBLE_DEVICES.",
    )
