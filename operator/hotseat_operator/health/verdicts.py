"""Pure rules for what a reading says of a GPU's health. Those for its NVLink fabric are in `fabric`."""

import re
from collections.abc import Iterator

from hotseat_operator.api.gpu_health import Verdict
from hotseat_operator.health.fabric import fabric_findings
from hotseat_operator.health.finding import RESET_REQUIRED, Finding, Severity
from hotseat_operator.health.reading import Field, Reading

MISSING = Finding(Severity.SOFT, "Missing", "nvidia-smi no longer lists it")
MIG_ENABLED = Finding(Severity.SOFT, "MIGEnabled", "it has been split by MIG")

# These classes follow NVIDIA's Xid catalogue.
_HARD_XIDS = {46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158}
_APPLICATION_XIDS = {8, 11, 13, 25, 31, 32, 43, 45, 68, 69, 92, 94}
_NVLINK_XIDS = range(144, 151)
_RECOVERY_XID = 154

_UNREADABLE = {"err!", "unknown error"}
_YES = {"yes", "1"}
_BAD_CHECKSUM = (Field.INFOROM_CHECKSUM, "invalid")
_VITAL = (Field.POWER, Field.TEMPERATURE, Field.PERFORMANCE, Field.ECC, Field.MIG)
_PENDING = (Field.REMAP_PENDING, Field.RETIREMENT_PENDING, Field.REPAIR_PENDING)
_WORN_OUT = {
    Field.REMAP_FAILURE: ("RemapFailed", "a row of its memory could not be remapped"),
    Field.SRAM_THRESHOLD: ("MemoryFailed", "its SRAM has had more uncorrected errors than NVIDIA allows"),
    Field.UNREPAIRABLE: ("MemoryFailed", "the driver says that its memory cannot be repaired"),
}
# A GPU from before Ampere can retire 64 pages, and NVIDIA replaces it when it has retired about this many.
_MANY_RETIRED_PAGES = 60
_TEMPERATURE_LIMITS = {
    Field.TEMPERATURE: Field.TEMPERATURE_LIMIT,
    Field.MEMORY_TEMPERATURE: Field.MEMORY_TEMPERATURE_LIMIT,
}
_AN_ACTION = re.compile(r"reset|reboot|drain|recover|^[1-9]$", re.IGNORECASE)


def findings(reading: Reading) -> list[Finding]:
    """Returns the reading's findings, the worst first. An Xid that recurs is listed only once."""
    found: dict[object, Finding] = {}
    for finding in _findings(reading):
        found.setdefault((finding.severity, finding.message.partition(":")[0]), finding)
    return sorted(found.values(), key=lambda finding: -finding.severity)


def verdict(found: list[Finding]) -> Verdict:
    """The verdict on a single reading, which no later probe has confirmed."""
    worst = max((finding.severity for finding in found), default=None)
    return "healthy" if worst is None else "degraded" if worst == Severity.WARNING else "faulty"


def node_remedy(fault: str) -> str:
    install = "Install NVIDIA's driver. In a container, check how it is given its GPUs."
    remedies = {
        "mismatch": "The driver was upgraded while loaded. Reboot the node.",
        "not installed": install,
        "library is missing": install,
        "not running": "Load or reinstall NVIDIA's driver. The kernel's log says why it did not start.",
        "lost GPU": "Ask for the others with nvidia-smi -i, and reboot the node to get the lost one back.",
        "NVML: Unknown Error": "A container may have lost its devices. Restart it, and try on the host.",
    }
    general = "Run nvidia-smi on the host, and read the kernel's log: dmesg | hotseat health -"
    return next((remedy for words, remedy in remedies.items() if words in fault), general)


def _findings(reading: Reading) -> Iterator[Finding]:
    for field, text in reading.values:
        said = text.lower()
        if field == Field.LOST or said == "gpu is lost":
            yield Finding(Severity.HARD, "Lost", text)
        elif said == "gpu requires reset" or (field == Field.RESET and said in _YES):
            yield Finding(Severity.HARD, RESET_REQUIRED, "the driver says that it requires a reset")
        elif field == Field.RECOVERY and _AN_ACTION.search(text):
            yield Finding(Severity.HARD, RESET_REQUIRED, f"the driver's recovery action is {text[:40]}")
        elif field in _WORN_OUT and said in _YES:
            yield Finding(Severity.HARD, *_WORN_OUT[field])
        elif field in _PENDING and said in _YES:
            yield Finding(Severity.SOFT, "RepairPending", f"{field} is pending")
        elif field == Field.THROTTLE:
            yield Finding(Severity.WARNING, "Throttled", f"it is throttled by {text.replace('_', ' ')}")
        elif field == Field.COMPUTE_MODE and said == "prohibited":
            yield Finding(Severity.SOFT, "ComputeProhibited", "its compute mode lets no process use it")
        elif field == Field.COMPUTE_MODE and said in ("exclusive_process", "e. process"):
            yield Finding(
                Severity.WARNING, "ExclusiveProcess", "its compute mode lets only one process use it"
            )
        elif field == Field.INFOROM or said == "corrupted inforom" or (field, said) == _BAD_CHECKSUM:
            yield Finding(Severity.WARNING, "InfoROMCorrupted", "its infoROM is corrupted")
        elif field == Field.XID:
            yield from _of_xid(text)
    yield from _of_memory_errors(reading)
    yield from fabric_findings(reading)
    yield from _of_sensors(reading)
    yield from _of_temperatures(reading)


def _of_memory_errors(reading: Reading) -> Iterator[Finding]:
    # Lifetime counts are not read, because they stay after a reset has retired or remapped the bad memory.
    if count := max(reading.numbers(Field.ECC) + reading.numbers(Field.UNCORRECTED), default=0):
        errors = f"{count} uncorrected ECC error{'s' if count > 1 else ''}"
        yield Finding(Severity.SOFT, "UncorrectedECC", f"it has had {errors} since its last reset")
    causes = (Field.RETIRED_SINGLE_BIT, Field.RETIRED_DOUBLE_BIT)
    if (retired := sum(max(reading.numbers(cause), default=0) for cause in causes)) >= _MANY_RETIRED_PAGES:
        yield Finding(Severity.WARNING, "ManyRetiredPages", f"it has retired {retired} pages of its memory")


def _of_temperatures(reading: Reading) -> Iterator[Finding]:
    for sensor, limits in _TEMPERATURE_LIMITS.items():
        # From Ada on, a limit is a margin of zero or less, and only the throttling shows that it was passed.
        limit = min(filter(None, reading.numbers(limits)), default=None)
        if limit and max(reading.numbers(sensor), default=0) > limit:
            yield Finding(Severity.WARNING, "Overheated", f"its {sensor} is above the limit of {limit} C")


def _of_sensors(reading: Reading) -> Iterator[Finding]:
    unreadable = {field for field, text in reading.values if text.lower() in _UNREADABLE}
    vital = [field for field in _VITAL if field in unreadable]
    # A board that reports no power cap has no usable power sensor, so `ERR!` there is not a fault.
    caps = reading.all(Field.POWER_CAP)
    if vital == [Field.POWER] and caps and all(cap in ("N/A", "Not Supported") for cap in caps):
        vital = []
    minor = [field for field in (Field.POWER, Field.FAN, Field.UTILIZATION) if field in unreadable]
    if vital:
        yield Finding(Severity.SOFT, "SensorError", f"nvidia-smi shows ERR! for {', '.join(vital)}")
    elif minor:
        yield Finding(Severity.WARNING, "MinorSensorError", f"nvidia-smi shows ERR! for {', '.join(minor)}")


def _of_xid(text: str) -> Iterator[Finding]:
    """Classifies an Xid. `text` is its number and the kernel's message, which an NVML event lacks."""
    number, _, said = text.partition(" ")
    xid, message = int(number), f"Xid {number}: {said[:120].strip()}".removesuffix(": ")
    if xid == _RECOVERY_XID:
        if action := re.search(r"to 0x0*[1-9a-f]\w* \(([^)]*)", said):
            yield Finding(
                Severity.HARD, "Xid", f"Xid {xid}: the driver's recovery action is {action[1][:40]}"
            )
    elif xid in _HARD_XIDS or (xid in _NVLINK_XIDS and re.search(r"(?<![-\w])fatal\b", said, re.IGNORECASE)):
        yield Finding(Severity.HARD, "Lost" if xid == 79 else "Xid", message)
    elif xid not in _APPLICATION_XIDS:
        yield Finding(Severity.WARNING, "MinorXid", message)
