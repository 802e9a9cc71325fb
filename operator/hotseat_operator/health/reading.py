"""What nvidia-smi or the kernel said, in one shape whatever the format."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

# The kernel leaves the function out of a bus id, and the domain has four digits or eight.
BUS_ID = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}(?:\.[0-7])?"
UUID = r"GPU-[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"


class Field(enum.StrEnum):
    """The values that matter for health. Each member's value is the name that messages use for it."""

    INDEX = "index"
    UUID = "UUID"
    BUS_ID = "bus id"
    PRODUCT = "product"
    MEMORY = "memory"
    RESERVED = "reserved memory"
    POWER = "power"
    POWER_CAP = "power cap"
    PERFORMANCE = "performance state"
    TEMPERATURE = "temperature"
    TEMPERATURE_LIMIT = "temperature limit"
    MEMORY_TEMPERATURE = "memory temperature"
    MEMORY_TEMPERATURE_LIMIT = "memory temperature limit"
    COMPUTE_MODE = "compute mode"
    # This is the ECC mode, or the total of uncorrected errors, since the table has one cell for both.
    ECC = "ECC"
    # This is the count in one part of the GPU. Like the total, it is volatile: a reset clears it.
    UNCORRECTED = "uncorrected ECC errors"
    MIG = "MIG mode"
    FAN = "fan"
    UTILIZATION = "utilization"
    RESET = "reset status"
    RECOVERY = "recovery action"
    REMAP_PENDING = "a row remap"
    RETIREMENT_PENDING = "a page retirement"
    REPAIR_PENDING = "a channel or TPC repair"
    REMAP_FAILURE = "remap failure"
    SRAM_THRESHOLD = "SRAM threshold"
    UNREPAIRABLE = "unrepairable memory"
    RETIRED_SINGLE_BIT = "pages retired for single-bit errors"
    RETIRED_DOUBLE_BIT = "pages retired for double-bit errors"
    THROTTLE = "throttling"
    INFOROM_CHECKSUM = "infoROM checksum"
    FABRIC_STATE = "state"
    FABRIC_STATUS = "status"
    FABRIC_SUMMARY = "health summary"
    FABRIC_BANDWIDTH = "bandwidth"
    FABRIC_ROUTE_RECOVERY = "route recovery in progress"
    FABRIC_ROUTE_UNHEALTHY = "route unhealthy"
    FABRIC_TIMEOUT_RECOVERY = "access timeout recovery"
    FABRIC_CONFIGURATION = "incorrect configuration"
    # These three come from error lines and from the kernel's log.
    LOST = "lost"
    INFOROM = "infoROM"
    XID = "Xid"
    # This stands for any other field, because a GPU that is lost or needs a reset says so in all of them.
    OTHER = "a field"


Values = tuple[tuple[Field, str], ...]


@dataclass(frozen=True)
class Reading:
    """What a text says of one GPU. An identifier that the text leaves out is None."""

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
        bus_id = bus_id and full_bus_id(bus_id)
        return cls(int(index) if index else None, first(Field.UUID, UUID), bus_id, values)

    def all(self, field: Field) -> list[str]:
        return [text for each, text in self.values if each == field]

    def numbers(self, field: Field) -> list[int]:
        """The field's whole numbers, without their units. `N/A` and other words are left out."""
        return [int(match[0]) for text in self.all(field) if (match := re.match("[0-9]{1,20}", text))]

    def is_same_gpu(self, other: "Reading") -> bool:
        """Compares the best identifier that both have. The bus id is first: people blank out UUIDs."""
        names = ((self.bus_id, other.bus_id), (self.uuid, other.uuid), (self.index, other.index))
        return next((ours == theirs for ours, theirs in names if None not in (ours, theirs)), False)


@dataclass(frozen=True)
class Sighting:
    """All that one text, or one probe, says."""

    gpus: tuple[Reading, ...] = ()
    node_fault: str | None = None
    # True if the text names every GPU that the driver has, so that a GPU that it lacks is missing.
    whole: bool = False


def full_bus_id(bus_id: str) -> str:
    """Writes a bus id as nvidia-smi does, with a domain of eight digits and a function."""
    domain, bus, device = bus_id.upper().split(":")
    return f"{domain:0>8}:{bus}:{device if '.' in device else device + '.0'}"


def merged(readings: Iterable[Reading]) -> tuple[Reading, ...]:
    """Merges the readings into one for each GPU. If their identifiers differ, the earlier ones are kept."""
    gpus: list[Reading] = []
    values: list[dict[tuple[Field, str], None]] = []
    # A pasted log has thousands of readings, so each is compared only with GPUs that share an identifier.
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
