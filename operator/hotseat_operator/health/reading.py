"""What nvidia-smi or the kernel said, in one shape whatever the format."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

# The kernel leaves out the function, and the domain has four digits or eight.
BUS_ID = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}(?:\.[0-7])?"
UUID = r"GPU-[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"


class Field(enum.StrEnum):
    """The values that matter. Each is named as a message names it."""

    INDEX = "index"
    UUID = "UUID"
    BUS_ID = "bus id"
    PRODUCT = "product"
    MEMORY = "memory"
    RESERVED = "reserved memory"
    POWER = "power"
    POWER_CAP = "power cap"
    TEMPERATURE = "temperature"
    PERFORMANCE = "performance state"
    ECC = "ECC"
    MIG = "MIG mode"
    FAN = "fan"
    UTILIZATION = "utilization"
    RESET = "reset status"
    RECOVERY = "recovery action"
    REMAP_PENDING = "a row remap"
    RETIREMENT_PENDING = "a page retirement"
    REPAIR_PENDING = "a channel or TPC repair"
    REMAP_FAILURE = "remap failure"
    THROTTLE = "throttling"
    # From error lines and the kernel's log.
    LOST = "lost"
    INFOROM = "infoROM"
    XID = "Xid"
    # Any other field, since a GPU that is lost or requires a reset says so in fields of all kinds.
    OTHER = "a field"


Values = tuple[tuple[Field, str], ...]


@dataclass(frozen=True)
class Reading:
    """One GPU. Whatever the text leaves out is None."""

    index: int | None = None
    uuid: str | None = None
    bus_id: str | None = None
    values: Values = ()

    @classmethod
    def of(cls, values: Iterable[tuple[Field, str]]) -> "Reading":
        values = tuple(dict.fromkeys((field, text.strip().strip("[]").strip()) for field, text in values))

        def first(field: Field, pattern: str) -> str | None:
            return next(
                (text for name, text in values if name == field and re.fullmatch(pattern, text)), None
            )

        index, bus_id = first(Field.INDEX, "[0-9]{1,4}"), first(Field.BUS_ID, BUS_ID)
        return cls(
            int(index) if index else None, first(Field.UUID, UUID), bus_id and full_bus_id(bus_id), values
        )

    def all(self, field: Field) -> list[str]:
        return [text for each, text in self.values if each == field]

    def is_same_gpu(self, other: "Reading") -> bool:
        """By the best name that both have. People blank out UUIDs, so the bus id comes first."""
        names = ((self.bus_id, other.bus_id), (self.uuid, other.uuid), (self.index, other.index))
        return next((ours == theirs for ours, theirs in names if None not in (ours, theirs)), False)


@dataclass(frozen=True)
class Sighting:
    """All that one text, or one probe, says."""

    gpus: tuple[Reading, ...] = ()
    node_fault: str | None = None
    # It names every GPU that the driver has, so one that it lacks is missing.
    whole: bool = False


def full_bus_id(bus_id: str) -> str:
    domain, bus, device = bus_id.upper().split(":")
    return f"{domain:0>8}:{bus}:{device if '.' in device else device + '.0'}"


def merged(readings: Iterable[Reading]) -> tuple[Reading, ...]:
    """One reading for each GPU. Where two give it different names, the earlier one's stand."""
    gpus: list[Reading] = []
    values: list[dict[tuple[Field, str], None]] = []
    # A pasted log has thousands of readings. Only a GPU that shares a name with one can be the same.
    having: defaultdict[object, set[int]] = defaultdict(set)
    for reading in readings:
        names = [name for name in (reading.bus_id, reading.uuid, reading.index) if name is not None]
        at = min((at for name in names for at in having[name] if gpus[at].is_same_gpu(reading)), default=None)
        for name in names:
            having[name].add(len(gpus) if at is None else at)
        if at is None:
            gpus.append(reading)
            values.append(dict.fromkeys(reading.values))
        else:
            known = gpus[at]
            index = reading.index if known.index is None else known.index
            gpus[at] = Reading(index, known.uuid or reading.uuid, known.bus_id or reading.bus_id)
            values[at] |= dict.fromkeys(reading.values)
    return tuple(replace(gpu, values=tuple(each)) for gpu, each in zip(gpus, values, strict=True))
