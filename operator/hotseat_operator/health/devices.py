"""The devices of one machine: its GPUs as nvidia-smi lists them, and CPU devices of a given size."""

import re
import uuid
from dataclasses import dataclass

from hotseat_engine.contract import DeviceKind
from hotseat_operator.api.shared_gpu import Status
from hotseat_operator.health.reading import Field, Reading
from hotseat_shared.sizes import format_size, parse_size

# This much of every GPU is never granted, to allow for fragmentation and for what an engine cannot count.
MARGIN_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Device:
    kind: DeviceKind
    index: int
    uuid: str
    product: str
    memory: str
    capacity: int
    bus_id: str | None = None

    @classmethod
    def stored_in(cls, status: Status) -> "Device":
        sizes = status.memory, status.capacity_bytes
        return cls(status.device_kind, status.index, status.uuid, status.product, *sizes, status.bus_id)

    def facts(self, node: str) -> dict[str, object]:
        """The fields of a SharedGPU's status that describe this device."""
        return {
            "node": node,
            "index": self.index,
            "uuid": self.uuid,
            "busId": self.bus_id,
            "product": self.product,
            "deviceKind": self.kind,
            "memory": self.memory,
            "capacityBytes": self.capacity,
        }


@dataclass(frozen=True)
class Census:
    """How many GPUs nvidia-smi lists on a machine, and how many of those MIG splits."""

    listed: int
    split: int


def cpu_device(node: str, index: int, size: int) -> Device:
    stable = uuid.uuid5(uuid.NAMESPACE_DNS, f"cpu-{index}.{node}.hotseat.dev")
    return Device("cpu", index, str(stable), "cpu", format_size(size), size)


def engine_device(kind: DeviceKind, uuid: str, capacity: int) -> str:
    """The value of the engine's `--device` flag for this device."""
    return f"cpu:{capacity}" if kind == "cpu" else uuid


def device_of(reading: Reading) -> Device | None:
    """The device that a reading describes. None if MIG splits the GPU, or it gives no UUID or size."""
    total = _bytes(reading, Field.MEMORY)
    if not reading.uuid or not total or is_split(reading):
        return None
    capacity = max(total - _bytes(reading, Field.RESERVED) - MARGIN_BYTES, 0)
    return Device(
        "cuda",
        reading.index or 0,
        reading.uuid,
        product_of(reading) or "unknown",
        format_size(total),
        capacity,
        reading.bus_id,
    )


def product_of(reading: Reading) -> str | None:
    """The last product name in the reading. nvidia-smi's table is read first, and cuts long names short."""
    names = [name for name in reading.all(Field.PRODUCT) if name not in ("ERR!", "Unknown Error")]
    return next((name for name in reversed(names) if not name.startswith("GPU ")), None)


def is_split(reading: Reading) -> bool:
    return "Enabled" in reading.all(Field.MIG)


def _bytes(reading: Reading, field: Field) -> int:
    sizes = (re.fullmatch(r"([0-9]{1,9}) MiB", text) for text in reading.all(field))
    return next((parse_size(f"{size[1]}Mi") for size in sizes if size), 0)
