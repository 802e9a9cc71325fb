"""The report of `nvidia-smi -q`, as text or as XML: for each GPU, named values in sections.

Only a value's own section is known, which is the last heading before it (see `_entered`). That is enough to
name every value that matters, and it needs neither the text's indents nor a whole XML document, which a paste
seldom has.
"""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from hotseat_operator.health.reading import BUS_ID, Field, Reading

# Each field's names in the text and in the XML, in lower case with underscores.
_ANYWHERE = {
    Field.PRODUCT: "product_name",
    Field.UUID: "gpu_uuid uuid",
    Field.BUS_ID: "bus_id pci_bus_id",
    Field.FAN: "fan_speed",
    Field.PERFORMANCE: "performance_state",
    Field.TEMPERATURE: "gpu_current_temp gpu_temp",
    Field.TEMPERATURE_LIMIT: (
        "gpu_max_operating_temp gpu_temp_max_gpu_threshold gpu_slowdown_temp gpu_temp_slow_threshold"
    ),
    Field.MEMORY_TEMPERATURE: "memory_current_temp memory_temp",
    Field.MEMORY_TEMPERATURE_LIMIT: "memory_max_operating_temp gpu_temp_max_mem_threshold",
    Field.UTILIZATION: "gpu_util",
    Field.COMPUTE_MODE: "compute_mode",
    Field.MIG: "current_mig",
    Field.ECC: "current_ecc",
    Field.RECOVERY: "gpu_recovery_action",
    Field.RESET: "reset_required drain_and_reset_recommended",
    Field.REMAP_PENDING: "remapped_row_pending",
    Field.REMAP_FAILURE: "remapping_failure_occurred remapped_row_failure",
    Field.RETIREMENT_PENDING: "pending_page_blacklist pending_blacklist pending_retirement",
    Field.REPAIR_PENDING: "channel_repair_pending tpc_repair_pending",
    Field.SRAM_THRESHOLD: "sram_threshold_exceeded",
    Field.UNREPAIRABLE: "unrepairable_memory",
    Field.POWER: "power_draw average_power_draw instantaneous_power_draw instant_power_draw",
    Field.POWER_CAP: "power_limit current_power_limit enforced_power_limit",
}
_BY_NAME = {name: field for field, names in _ANYWHERE.items() for name in names.split()}
_BY_SECTION = {
    ("mig_mode", "current"): Field.MIG,
    ("ecc_mode", "current"): Field.ECC,
    ("utilization", "gpu"): Field.UTILIZATION,
    ("temperature", "gpu"): Field.TEMPERATURE,
    ("remapped_rows", "pending"): Field.REMAP_PENDING,
    ("retired_pages", "pending"): Field.RETIREMENT_PENDING,
    ("fb_memory_usage", "total"): Field.MEMORY,
    ("fb_memory_usage", "reserved"): Field.RESERVED,
    ("retired_pages", "single_bit_ecc"): Field.RETIRED_SINGLE_BIT,
    ("retired_pages", "double_bit_ecc"): Field.RETIRED_DOUBLE_BIT,
    ("multiple_single_bit_retirement", "retired_count"): Field.RETIRED_SINGLE_BIT,
    ("double_bit_retirement", "retired_count"): Field.RETIRED_DOUBLE_BIT,
    ("fabric", "state"): Field.FABRIC_STATE,
    ("fabric", "status"): Field.FABRIC_STATUS,
    ("health", "summary"): Field.FABRIC_SUMMARY,
    ("health", "bandwidth"): Field.FABRIC_BANDWIDTH,
    ("health", "route_recovery_in_progress"): Field.FABRIC_ROUTE_RECOVERY,
    ("health", "route_unhealthy"): Field.FABRIC_ROUTE_UNHEALTHY,
    ("health", "access_timeout_recovery"): Field.FABRIC_TIMEOUT_RECOVERY,
    ("health", "incorrect_configuration"): Field.FABRIC_CONFIGURATION,
}
# This matches a section and a name. GPUs before Turing count double-bit errors, and later ones uncorrectable.
_UNCORRECTED = re.compile(
    r"volatile(_count)? [sd]ram_uncorrectable.*"
    r"|volatile/double_bit (device_memory|register_file|l[12]_cache|texture_\w+|cbu|total)"
)
# These sections have a power draw too, which many healthy boards cannot read.
_NOT_THE_GPU = {"module_power_readings", "gpu_memory_power_readings"}
_THROTTLE = re.compile(r"(?:clocks_[a-z]+_reason_)?(hw_(?:thermal_|power_brake_)?|sw_thermal_)slowdown")
_NAMES = {Field.PRODUCT, Field.UUID, Field.BUS_ID}
# A GPU has each of these fields once. If the headings were left out, a repeat begins the next GPU.
_SINGLE = _NAMES | {Field.FAN, Field.PERFORMANCE, Field.TEMPERATURE}
_SINGLE |= {Field.RECOVERY, Field.REMAP_FAILURE, Field.REMAP_PENDING, Field.FABRIC_STATE}
_READING = re.compile(
    r"[\d.]+ [WC%]|P\d+|Yes|No|N/A|None|Reset|Reboot|Drain.*|GPU .*|Unknown Error|\w+slowdown"
    r"|Completed|In Progress|Not Started|Not Supported|Prohibited|Exclusive_Process"
)
_SAYS_SOMETHING = re.compile(r"\[?GPU (requires reset|is lost)\]?")

_HEADING = re.compile(rf"(?:^|\s)GPU ({BUS_ID})$")
_TAG = re.compile(r"<(\w{1,60})([^<>]{0,200})>([^<]*)(?=(</)?)")
_GAP = re.compile(r"^[ \t(\[]{0,20}(\.\.\.|…)", re.MULTILINE)
_GPU = "GPU heading"

# An item is a section, a name and a value. A GPU's heading is an item too, and its value is the bus id.
_Item = tuple[str, str, str]


def parse_query(text: str, lost: set[int]) -> list[Reading]:
    return _readings(_text_items(text), lost, has_gaps=bool(_GAP.search(text)))


def parse_xml(text: str, lost: set[int]) -> list[Reading]:
    # The supported clocks are dropped first, because they are four fifths of the document and of no use here.
    parts = text.split("<supported_clocks>")
    kept = [parts[0], *(part.rpartition("</supported_clocks>")[2] for part in parts[1:])]
    return _readings(_xml_items("".join(kept)), lost, has_gaps=bool(_GAP.search(text)))


def _text_items(text: str) -> Iterator[_Item]:
    section, before = "", ("", "")
    for line in text.splitlines():
        line = " ".join(line.split())
        name, colon, value = line.partition(" :") if " :" in line else line.partition(": ")
        # A `grep -n` or a log may have put something before the name.
        name = re.split(r"[:\]]|^\d+-", name)[-1].strip().lower().replace(" ", "_")
        if heading := _HEADING.search(line) if not colon else None:
            yield (section := ""), _GPU, heading[1]
        elif colon:
            # If the section's heading was left out, this line shows that the one before was about remapped
            # rows.
            if name == "remapping_failure_occurred" and before[0] == "pending" and section != "remapped_rows":
                yield "remapped_rows", *before
            yield section, name, value
            before = (name, value)
        elif line:
            section = _entered(section, name)


def _xml_items(text: str) -> Iterator[_Item]:
    section = ""
    for name, attributes, value, closed in _TAG.findall(text):
        if name == "gpu":
            bus_id = re.search(BUS_ID, attributes)
            yield (section := ""), _GPU, bus_id[0] if bus_id else ""
        elif closed:
            yield section, name, html.unescape(value)
        else:
            section = _entered(section, name)


def _entered(section: str, heading: str) -> str:
    """The section after a heading. Two headings keep their parent, since lifetime counts have them too."""
    return f"{section.partition('/')[0]}/{heading}" if heading in ("single_bit", "double_bit") else heading


def _readings(items: Iterable[_Item], lost: set[int], *, has_gaps: bool) -> list[Reading]:
    """Groups the items by GPU. `lost` has the indexes of attached GPUs that the report leaves out."""
    reports: list[tuple[int | None, list[list[tuple[Field, str]]]]] = [(None, [])]
    headed, seen = False, set[Field]()
    for section, name, value in items:
        gpus, value = reports[-1][1], value.strip()
        if name == "attached_gpus":
            reports.append((int(value) if re.fullmatch("[0-9]{1,4}", value) else None, []))
        elif name == _GPU:
            gpus.append([(Field.BUS_ID, value)])
            headed = True
        elif found := _value(section, name, value):
            if not gpus or (not headed and found[0] in seen & _SINGLE):
                gpus.append([])
                headed, seen = False, set()
            gpus[-1].append(found)
            seen.add(found[0])
    return [
        reading
        for attached, gpus in reports
        for reading in _numbered(list(filter(_is_a_gpu, map(Reading.of, gpus))), attached, lost, has_gaps)
    ]


def _is_a_gpu(reading: Reading) -> bool:
    """True if the values look like nvidia-smi's. Many other tools print a UUID, a bus id or a fan too."""
    telling = any(field not in _NAMES and _READING.fullmatch(text) for field, text in reading.values)
    telling = telling or bool(reading.numbers(Field.UNCORRECTED))
    return bool(reading.uuid or telling or (reading.bus_id and reading.values[0][0] == Field.BUS_ID))


def _value(section: str, name: str, value: str) -> tuple[Field, str] | None:
    field = _BY_SECTION.get((section, name)) or _BY_NAME.get(name)
    if field and section not in _NOT_THE_GPU:
        return field, value
    if _UNCORRECTED.fullmatch(f"{section} {name}"):
        return Field.UNCORRECTED, value
    if value == "Active" and (throttle := _THROTTLE.fullmatch(name)):
        return Field.THROTTLE, f"{throttle[1]}slowdown"
    return (Field.OTHER, value) if _SAYS_SOMETHING.fullmatch(value) else None


def _numbered(gpus: list[Reading], attached: int | None, lost: set[int], has_gaps: bool) -> list[Reading]:
    """Gives each GPU the index of its position, unless the report may show only some GPUs, as under `-i`."""
    if attached is None or (len(gpus) + len(lost) < attached and (len(gpus) == 1 or has_gaps)):
        return gpus
    indexes = (index for index in itertools.count() if index not in lost)
    return [replace(gpu, index=index) for gpu, index in zip(gpus, indexes, strict=False)]
