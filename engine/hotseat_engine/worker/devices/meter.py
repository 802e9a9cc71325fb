"""Measures what this process holds on a GPU, whatever its neighbours do and whatever its pid is there.

The GPU's free memory says nothing while others start and stop. NVML lists each process's memory, but
under pids of another namespace, or as zero, depending on the driver. So the process gives up a known
amount, takes it back, and looks for the one entry that followed.
"""

import logging

import pynvml

from hotseat_engine.worker.execution.device_model import DeviceModel

log = logging.getLogger(__name__)
_SIGNAL = 64 * 2**20


def held_bytes(uuid: str, model: DeviceModel, chunk: int) -> int | None:
    """Returns all the bytes that this process holds, its arena included, or None if NVML does not show it."""
    size = model.arena.size
    signal = min(max(_SIGNAL // chunk, 1) * chunk, size)
    before = _usage(uuid)
    model.resize(size - signal)
    during = _usage(uuid)
    model.resize(size)
    after = _usage(uuid)
    followed = [
        max(before[pid], after[pid])
        for pid in before.keys() & during.keys() & after.keys()
        if all(abs(full[pid] - during[pid] - signal) <= signal // 8 for full in (before, after))
    ]
    return followed[0] if len(followed) == 1 else None


def _usage(uuid: str) -> dict[int, int]:
    try:
        pynvml.nvmlInit()
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.debug("NVML cannot list the processes of %s: %s", uuid, error)
        return {}
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}
