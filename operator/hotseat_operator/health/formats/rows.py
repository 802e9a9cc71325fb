"""The CSV of `nvidia-smi --query-gpu`, under its header or under the command that made it."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from hotseat_operator.health.reading import Field, Reading

_NAMES = {
    Field.INDEX: "index",
    Field.UUID: "uuid gpu_uuid",
    Field.BUS_ID: "pci.bus_id gpu_bus_id",
    Field.PRODUCT: "name gpu_name",
    Field.POWER: "power.draw power.draw.average power.draw.instant",
    Field.POWER_CAP: "power.limit enforced.power.limit",
    Field.TEMPERATURE: "temperature.gpu",
    Field.PERFORMANCE: "pstate",
    Field.ECC: "ecc.mode.current ecc.errors.uncorrected.volatile.total",
    Field.MIG: "mig.mode.current",
    Field.FAN: "fan.speed",
    Field.UTILIZATION: "utilization.gpu",
    Field.RESET: "reset_status.reset_required reset_status.drain_and_reset_recommended",
    Field.RECOVERY: "gpu_recovery_action",
    Field.REMAP_PENDING: "remapped_rows.pending",
    Field.REMAP_FAILURE: "remapped_rows.failure",
    Field.RETIREMENT_PENDING: "retired_pages.pending",
    Field.RETIRED_SINGLE_BIT: "retired_pages.single_bit_ecc.count retired_pages.sbe",
    Field.RETIRED_DOUBLE_BIT: "retired_pages.double_bit.count retired_pages.dbe",
    Field.SRAM_THRESHOLD: "ecc.errors.uncorrected.aggregate.sram.thresholdexceeded",
    Field.COMPUTE_MODE: "compute_mode",
    Field.INFOROM_CHECKSUM: "inforom.checksum_validation",
    Field.FABRIC_STATE: "fabric.state",
    Field.FABRIC_STATUS: "fabric.status",
    Field.FABRIC_SUMMARY: "fabric.health.summary",
    Field.FABRIC_BANDWIDTH: "fabric.health.bandwidth",
    Field.FABRIC_ROUTE_RECOVERY: "fabric.health.route_recovery_in_progress",
    Field.FABRIC_ROUTE_UNHEALTHY: "fabric.health.route_unhealthy",
    Field.FABRIC_TIMEOUT_RECOVERY: "fabric.health.access_timeout_recovery",
    Field.FABRIC_CONFIGURATION: "fabric.health.incorrect_configuration",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split()}
_COLUMN = re.compile(r"([a-z][\w.]*)( ?\[[^\]]*\])?")
_THROTTLE = re.compile(r"clocks_[a-z]+_reasons\.(hw_\w*slowdown|sw_thermal_slowdown)")
# Any spreadsheet may have an index and a name, so a CSV counts as nvidia-smi's only if a column or a cell
# matches one of these.
_TELLTALE_COLUMN = re.compile(
    r"(memory|power|temperature|utilization|fan|pcie?|ecc|mig|clocks\w*|remapped_rows|retired_pages|reset_status)\."
    r"|(fabric|inforom)\."
    r"|(pstate|driver_version|compute_(cap|mode)|gpu_(uuid|bus_id|name|recovery_action))$"
)
_TELLTALE_CELL = re.compile(r"NVIDIA |Tesla [A-Z]\d|Quadro |GeForce |GPU-[0-9a-f]{8}|\[GPU ")
# Any line would pass for a row of one column, so such a row has to look like one of nvidia-smi's values.
_LONE_CELL = re.compile(
    r"\[[A-Z][\w /]*\]|[-\d.]+( \S+)?|P\d+|N/A|[0-9A-F:.]+|Yes|No|None|Reset|Reboot|Drain.*"
    r"|(Not )?Active|(En|Dis)abled|(NVIDIA|Tesla|Quadro|GeForce) [\w -]*|GPU-\S+"
    r"|Completed|In Progress|Not Started|Not Supported|Success|Unknown Error|Insufficient \w+|Timeout"
    r"|Healthy|Unhealthy|Limited Capacity|Full|Degraded|True|False"
    r"|Default|Prohibited|Exclusive_\w+|(in)?valid"
)
_ERROR_LINE = re.compile(r"Unable to |WARNING: |No devices |Failed to |NVIDIA-SMI has ")
_SOME_GPUS = re.compile(r"nvidia-smi.{0,400} (-i |--id[= ])")
_ONE_ROUND = timedelta(seconds=0.4)
_COMMAND = re.compile(r"--query-(?:gpu|remapped-rows)[= ][\"']?([\w.,]+)")


def parse_csv(text: str, lost: set[int]) -> list[Reading]:
    """Returns a reading for each row. `lost` has the indexes of the GPUs that have no row."""
    readings: list[Reading] = []
    only_some = _SOME_GPUS.search(text)
    for columns, rows in _blocks(text):
        ours = any(map(_TELLTALE_COLUMN.match, columns))
        ours = ours or any(_TELLTALE_CELL.match(cell) for row in rows for cell in row)
        # If there is a pid column, each row is a process and not a GPU.
        if ours and "pid" not in columns:
            gpus = [Reading.of(map(_value, columns, row)) for row in rows]
            readings += gpus if only_some else _numbered(gpus, _rounds(columns, rows), lost)
    return readings


def _blocks(text: str) -> list[tuple[list[str], list[list[str]]]]:
    """Splits the text into blocks, each of which is a header and the rows under it."""
    blocks: list[tuple[list[str], list[list[str]]]] = []
    delimiter, open_ = ",", False
    for line in filter(None, map(str.strip, text.splitlines())):
        # A spreadsheet may have saved the file again with another delimiter.
        its_own = max(",;\t", key=line.count)
        if command := _COMMAND.search(line):
            blocks.append((command[1].lower().split(","), []))
            delimiter, open_ = ",", True
        elif columns := _header(_cells(line, its_own)):
            blocks.append((columns, []))
            delimiter, open_ = its_own, True
        elif open_ and not _ERROR_LINE.match(line) and any(cells := _cells(line, delimiter)):
            columns, rows = blocks[-1]
            fits = len(cells) == len(columns) and (len(cells) > 1 or _LONE_CELL.fullmatch(cells[0]))
            # A paste may end in the middle of a row.
            if fits or (1 < len(cells) < len(columns) and text.rstrip().endswith(line)):
                rows.append(cells)
            elif rows:
                open_ = False
    return blocks


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _header(cells: list[str]) -> list[str]:
    """The columns, if these cells are a header. A person may have added a column, even a nameless one."""
    columns = [match[1] if (match := _COLUMN.fullmatch(cell.lower())) else "" for cell in cells]
    known = sum(column in _FIELDS or bool(_TELLTALE_COLUMN.match(column)) for column in columns)
    return columns if known and known >= columns.count("") else []


def _value(column: str, cell: str) -> tuple[Field, str]:
    if cell == "Active" and (throttle := _THROTTLE.fullmatch(column)):
        return Field.THROTTLE, throttle[1]
    if column in _FIELDS:
        return _FIELDS[column], cell
    return Field.UNCORRECTED if column.startswith("ecc.errors.uncorrected.volatile.") else Field.OTHER, cell


def _rounds(columns: list[str], rows: list[list[str]]) -> list[int]:
    """Each row's position in its round of `--loop`. The rows of a round are printed within a moment."""
    places: list[int] = []
    last = None
    for row in rows:
        try:
            time = datetime.strptime(row[columns.index("timestamp")], "%Y/%m/%d %H:%M:%S.%f")
        except (ValueError, IndexError):
            time = None
        anew = time and last and abs(time - last) > _ONE_ROUND
        places.append(0 if anew or not places else places[-1] + 1)
        last = time
    return places


def _numbered(gpus: list[Reading], places: list[int], lost: set[int]) -> Iterator[Reading]:
    """Gives an index to each GPU that lacks one. nvidia-smi prints its rows in the order of the indexes."""
    unused = (index for index in itertools.count() if index not in lost)
    indexes: dict[object, int] = {}
    for place, gpu in zip(places, gpus, strict=True):
        if (name := gpu.bus_id or gpu.uuid or place) not in indexes:
            indexes[name] = next(unused)
        yield gpu if gpu.index is not None else replace(gpu, index=indexes[name])
