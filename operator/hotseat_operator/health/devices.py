"""The devices of one machine: its GPUs as nvidia-smi lists them, and CPU devices of a given size."""

import asyncio
import contextlib
import re
import uuid
from dataclasses import dataclass
from xml.etree import ElementTree

from hotseat_engine.contract import DeviceKind

PROBE_SECONDS = 30.0
# Kept back on every GPU, for fragmentation and for what an engine cannot count.
MARGIN_BYTES = 512 * 2**20
_MiB = 2**20


class ProbeFailed(Exception):
    pass


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    index: int
    uuid: str
    product: str
    memory: int
    capacity: int
    bus_id: str | None = None


def cpu_device(node: str, index: int, size: int) -> Device:
    stable = uuid.uuid5(uuid.NAMESPACE_DNS, f"cpu-{index}.{node}.hotseat.dev")
    return Device("cpu", index, str(stable), "cpu", size, size)


def engine_device(kind: DeviceKind, uuid: str, capacity: int) -> str:
    """The engine's `--device` for it."""
    return f"cpu:{capacity}" if kind == "cpu" else uuid


async def list_gpus() -> list[Device]:
    """Raises `FileNotFoundError` on a machine without nvidia-smi."""
    probe = await asyncio.create_subprocess_exec(
        "nvidia-smi", "-q", "-x", stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            output, _ = await probe.communicate()
    except TimeoutError:
        raise ProbeFailed(f"nvidia-smi did not answer within {PROBE_SECONDS:.0f} s") from None
    finally:
        # Never waited for: on a sick GPU it can be unkillable for minutes.
        with contextlib.suppress(ProcessLookupError):
            probe.kill()
    return parse_gpus(output.decode(errors="replace"))


def parse_gpus(output: str) -> list[Device]:
    """Reads `nvidia-smi -q -x`. GPUs split by MIG, and those that give no UUID or size, are left out."""
    document = re.search(r"<nvidia_smi_log>.*</nvidia_smi_log>", output, re.DOTALL)
    try:
        log = ElementTree.fromstring(document[0] if document else "")
    except ElementTree.ParseError:
        raise ProbeFailed(f"nvidia-smi said: {' '.join(output.split())[:300] or 'nothing'}") from None
    gpus = []
    for index, gpu in enumerate(log.findall("gpu")):
        gpu_uuid, total = gpu.findtext("uuid", "").strip(), _bytes(gpu.findtext("fb_memory_usage/total"))
        if gpu_uuid.startswith("GPU-") and total and gpu.findtext("mig_mode/current_mig") != "Enabled":
            capacity = max(total - _bytes(gpu.findtext("fb_memory_usage/reserved")) - MARGIN_BYTES, 0)
            product = gpu.findtext("product_name", "unknown").strip()
            gpus.append(Device("cuda", index, gpu_uuid, product, total, capacity, gpu.get("id")))
    return gpus


def _bytes(text: str | None) -> int:
    match = re.fullmatch(r"\s*(\d+) MiB\s*", text or "")
    return int(match[1]) * _MiB if match else 0
