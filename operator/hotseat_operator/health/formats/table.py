"""The table of plain `nvidia-smi`. It is read as a run of words, so its layout may have been lost."""

import re

from hotseat_operator.health.reading import BUS_ID, Field, Reading

_NONE = r"N/A|ERR!"
# A GPU has two rows, or from driver 450 on three. Rows of MIG devices and of processes match none of these.
_ROWS = re.compile(
    rf"""
    (?:\|\ ?(?P<index>\d{{1,3}})\ (?P<name>[^|]{{1,70}}))?
    \|\ ?(?P<bus>{BUS_ID}|(?(index)(?:{_NONE}|\S+:\S+:\S+\.\S)|(?!)))(?:\ (?:On|Off|{_NONE}))?\ ?\|
    (?:\ ?(?P<ecc>[^|\ ]+)\ ?(?=\|))?
    |
    (?<![\w%/])
    (?:(?P<fan>{_NONE}|\d{{1,3}}%)\ ?(?P<temperature>{_NONE}|-?\d{{1,3}}C)\ ?(?P<state>{_NONE}|P\d{{1,2}})\ ?
      |(?=ERR!\ ?/\ ?\d+W))
    (?P<power>{_NONE}|\d{{1,5}}W)(?:\ ?/\ ?(?P<cap>{_NONE}|\d{{1,5}}W))?
    (?:\ ?\|(?P<memory>[^|]{{0,40}})\|\ ?(?P<utilization>{_NONE}|\d{{1,3}}%)
      (?:\ (?P<mode>Prohibited|E\.\ Process))?)?
    |
    \|\ \|\ \|\ (?P<mig>ERR!|Enabled|Disabled)
    """,
    re.VERBOSE,
)
_FIELDS = {
    "index": Field.INDEX,
    "name": Field.PRODUCT,
    "bus": Field.BUS_ID,
    "ecc": Field.ECC,
    "fan": Field.FAN,
    "temperature": Field.TEMPERATURE,
    "state": Field.PERFORMANCE,
    "power": Field.POWER,
    "cap": Field.POWER_CAP,
    "memory": Field.OTHER,
    "utilization": Field.UTILIZATION,
    "mode": Field.COMPUTE_MODE,
    "mig": Field.MIG,
}
# With MIG on, a GPU's own cell has no count of uncorrected errors. Each of its devices has one, in this row.
_MIG_DEVICE_ERRORS = re.compile(
    r"\| ?(\d{1,3})(?: \d{1,3}){3} ?\|[^|]{1,40}MiB ?\| ?\d{1,3} ([1-9]\d{0,19}) ?\|"
)
_AFTER_THE_NAME = re.compile(r" (On|Off|N/A|ERR!|WDDM|TCC|MCDM) ?$")


def parse_table(text: str) -> list[Reading]:
    gpus: list[dict[str, str]] = []
    words = " ".join(text.split())
    for match in _ROWS.finditer(words):
        cells = {name: cell for name, cell in match.groupdict().items() if cell}
        if "name" in cells:
            cells["name"] = _AFTER_THE_NAME.sub("", cells["name"])
        if "bus" in cells or ("power" in cells and (not gpus or "power" in gpus[-1])):
            gpus.append(cells)
        elif gpus:
            gpus[-1] |= cells
    readings = [Reading.of((_FIELDS[name], cell) for name, cell in cells.items()) for cells in gpus]
    return readings + [
        Reading.of([(Field.INDEX, index), (Field.UNCORRECTED, count)])
        for index, count in _MIG_DEVICE_ERRORS.findall(words)
    ]
