#!/usr/bin/env python3
"""A stand-in nvidia-smi, over the file that gpus.py writes. Needs only the standard library.

In a container it shows the GPUs whose device files were injected, numbered from 0. With STANDIN_GPUS naming
a file, it shows every GPU in that file.
"""

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any, NoReturn
from xml.etree import ElementTree

Gpu = dict[str, Any]

INJECTED_FILE = Path("/run/nvidia-standin/gpus.json")
POWER_LIMIT = "300.00 W"
UNITS = {"memory": "MiB", "power": "W", "fan": "%", "utilization": "%"}
# A GPU's entries that gpus.py leaves out. These are the readings of a healthy GPU that has no NVLink fabric.
DEFAULTS = {
    "computeMode": "Default",
    "uncorrectedErrors": 0,
    "lifetimeUncorrectedErrors": 0,
    "sramThresholdExceeded": "No",
    "fabricState": "N/A",
    "fabricStatus": "N/A",
    "fabricSummary": "N/A",
}
# An older driver than this leaves the field out of its report, and refuses a whole query that names it.
FIRST_DRIVER = {
    "fabric.state": 525,
    "fabric.status": 525,
    "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": 535,
    "gpu_recovery_action": 570,
    "fabric.health.summary": 580,
}


def fail(message: str, status: int) -> NoReturn:
    print(message)  # as the real one does, on standard output
    sys.exit(status)


def read_node() -> dict[str, Any]:
    file = Path(os.environ.get("STANDIN_GPUS") or INJECTED_FILE)
    if not file.exists():
        fail("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9)
    while (node := json.loads(file.read_text())).get("hangs"):
        time.sleep(0.1)
    if "says" in node:
        fail(node["says"], 18)
    return node


def visible_gpus(node: dict[str, Any]) -> list[Gpu]:
    everything = os.environ.get("STANDIN_GPUS")
    visible = [gpu for gpu in node["gpus"] if everything or Path(f"/dev/nvidia{gpu['minor']}").exists()]
    return [
        DEFAULTS | gpu | {"index": str(index), "driver": node["driver"]} for index, gpu in enumerate(visible)
    ]


def has_field(gpu: Gpu, field: str) -> bool:
    return int(gpu["driver"].partition(".")[0]) >= FIRST_DRIVER.get(field, 0)


def without_the_lost(gpus: list[Gpu], *, stop: bool) -> list[Gpu]:
    """Drivers up to 550 stop at the first lost GPU. Later ones name each, and go on."""
    for gpu in (gpu for gpu in gpus if gpu.get("lost")):
        name = gpu["busId"][4:] if stop else f"{gpu['index']}: {gpu['busId'][4:]}"
        print(f"Unable to determine the device handle for GPU{name}: Unknown Error")
        if stop:
            sys.exit(255)
    return [gpu for gpu in gpus if not gpu.get("lost")]


def mig_mode(gpu: Gpu) -> str:
    return "Enabled" if gpu["migSlices"] else "Disabled"


def as_table(gpus: list[Gpu], driver: str) -> str:
    def cell(text: str) -> str:
        number = re.fullmatch(r"(P?\d+)(?:\.\d+)? ?(\S?)", text)
        return number[1] + number[2] if number else "N/A" if text == "N/A" else "ERR!"

    rule = f"+{'-' * 41}+{'-' * 24}+{'-' * 22}+"
    lines = [
        time.ctime(),
        rule,
        f"| NVIDIA-SMI {driver:<22} Driver Version: {driver:<38}|",
        rule,
    ]
    for gpu in gpus:
        names = ("fan", "temperature", "performanceState", "power", "utilization")
        fan, heat, state, power, load = (cell(gpu[name]) for name in names)
        used = f"0MiB / {gpu['memoryMiB']:>6}MiB"
        errors, mode = gpu["uncorrectedErrors"], gpu["computeMode"].replace("Exclusive_", "E. ")
        lines += [
            f"| {gpu['index']:>3}  {gpu['product']:<30} On  | {gpu['busId']:>18} Off | {errors:>20} |",
            f"|{fan:>4} {heat:>5} {state:>4} {power:>16} /  300W | {used:>22} | {load:>7} {mode:>12} |",
            f"|{'':41}|{'':24}| {mig_mode(gpu):>20} |",
            rule,
        ]
    return "\n".join(lines)


def memory(gpu: Gpu) -> dict[str, str]:
    total, reserved = gpu["memoryMiB"], gpu["reservedMiB"]
    sizes = {"total": total, "reserved": reserved, "used": 0, "free": total - reserved}
    return {name: f"{size} MiB" for name, size in sizes.items()}


def lifetime_errors(gpu: Gpu) -> int:
    return int(max(gpu["uncorrectedErrors"], gpu["lifetimeUncorrectedErrors"]))


def csv_fields(gpu: Gpu) -> dict[str, str]:
    def reading(text: str) -> str:
        return text if re.match(r"P?\d", text) else f"[{text}]"

    return {
        "index": gpu["index"],
        "uuid": gpu["uuid"],
        "gpu_uuid": gpu["uuid"],
        "name": gpu["product"],
        "gpu_name": gpu["product"],
        "pci.bus_id": gpu["busId"],
        "gpu_bus_id": gpu["busId"],
        "driver_version": gpu["driver"],
        "compute_cap": gpu.get("computeCapability", "8.0"),
        **{f"memory.{name}": size for name, size in memory(gpu).items()},
        "power.draw": reading(gpu["power"]),
        "power.limit": POWER_LIMIT,
        "temperature.gpu": reading(gpu["temperature"]).removesuffix(" C"),
        "pstate": reading(gpu["performanceState"]),
        "fan.speed": reading(gpu["fan"]),
        "utilization.gpu": reading(gpu["utilization"]),
        "gpu_recovery_action": gpu["recoveryAction"],
        "compute_mode": gpu["computeMode"],
        "ecc.errors.uncorrected.volatile.total": str(gpu["uncorrectedErrors"]),
        "ecc.errors.uncorrected.aggregate.total": str(lifetime_errors(gpu)),
        "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": gpu["sramThresholdExceeded"],
        "fabric.state": gpu["fabricState"],
        "fabric.status": gpu["fabricStatus"],
        "fabric.health.summary": gpu["fabricSummary"],
    }


def as_csv(gpus: list[Gpu], fields: list[str], options: list[str]) -> str:
    if "csv" not in options or set(options) - {"csv", "noheader", "nounits"}:
        fail("Format modifier is not recognized.", 2)
    for field in fields:
        if field not in csv_fields(gpus[0]) or not has_field(gpus[0], field):
            fail(f'Field "{field}" is not a valid field to query.', 2)
    units = {field: UNITS.get(field.partition(".")[0]) for field in fields}
    rows = [] if "noheader" in options else [[f"{f} [{units[f]}]" if units[f] else f for f in fields]]
    for values in map(csv_fields, gpus):
        rows.append([values[f].removesuffix(f" {units[f]}" if "nounits" in options else "") for f in fields])
    return "\n".join(", ".join(row) for row in rows)


def ecc_errors(gpu: Gpu) -> dict[str, Any]:
    none = dict.fromkeys(["sram_correctable", "sram_uncorrectable", "dram_correctable"], 0)
    aggregate = none | {"dram_uncorrectable": lifetime_errors(gpu)}
    if has_field(gpu, "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded"):
        aggregate["sram_threshold_exceeded"] = gpu["sramThresholdExceeded"]
    return {"volatile": none | {"dram_uncorrectable": gpu["uncorrectedErrors"]}, "aggregate": aggregate}


def fabric(gpu: Gpu) -> dict[str, Any]:
    fields = {"state": gpu["fabricState"], "status": gpu["fabricStatus"]}
    if has_field(gpu, "fabric.health.summary"):
        fields["health"] = {"summary": gpu["fabricSummary"]}
    return {"fabric": fields} if has_field(gpu, "fabric.state") else {}


def xml_fields(gpu: Gpu) -> dict[str, Any]:
    domain, bus, slot = gpu["busId"].split(":")
    slowdowns = ["sw_power_cap", "hw_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown"]
    return {
        "product_name": gpu["product"],
        "product_brand": "NVIDIA",
        "product_architecture": "Ampere",
        "persistence_mode": "Enabled",
        "mig_mode": {"current_mig": mig_mode(gpu), "pending_mig": mig_mode(gpu)},
        "mig_devices": "None",
        "uuid": gpu["uuid"],
        "minor_number": gpu["minor"],
        **({"gpu_recovery_action": gpu["recoveryAction"]} if has_field(gpu, "gpu_recovery_action") else {}),
        "pci": {"pci_bus": bus, "pci_device": slot[:2], "pci_domain": domain[4:], "pci_bus_id": gpu["busId"]},
        "fan_speed": gpu["fan"],
        "performance_state": gpu["performanceState"],
        "clocks_event_reasons": {f"clocks_event_reason_{name}": "Not Active" for name in slowdowns},
        "fb_memory_usage": memory(gpu),
        # Its elements have the same names as fb_memory_usage's, which a careless parser mixes up.
        "bar1_memory_usage": {"total": "256 MiB", "used": "1 MiB", "free": "255 MiB"},
        "compute_mode": gpu["computeMode"],
        "utilization": {"gpu_util": gpu["utilization"], "memory_util": "0 %"},
        "ecc_mode": {"current_ecc": "Enabled", "pending_ecc": "Enabled"},
        "ecc_errors": ecc_errors(gpu),
        "retired_pages": {"pending_retirement": "N/A"},
        "remapped_rows": {
            "remapped_row_corr": 0,
            "remapped_row_unc": 0,
            "remapped_row_pending": "No",
            "remapped_row_failure": "No",
        },
        "temperature": {"gpu_temp": gpu["temperature"], "gpu_temp_max_threshold": "92 C"},
        "gpu_power_readings": {
            "power_state": gpu["performanceState"],
            "average_power_draw": gpu["power"],
            "instant_power_draw": gpu["power"],
            "current_power_limit": POWER_LIMIT,
        },
        "module_power_readings": {"average_power_draw": "N/A", "instant_power_draw": "N/A"},
        **fabric(gpu),
        "processes": "\n\t\t",
    }


def fill(parent: ElementTree.Element, fields: dict[str, Any]) -> None:
    for tag, value in fields.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            fill(child, value)
        else:
            child.text = str(value)


def as_xml(gpus: list[Gpu], driver: str) -> str:
    log = ElementTree.Element("nvidia_smi_log")
    fill(log, {"timestamp": time.ctime(), "driver_version": driver, "cuda_version": "13.2"})
    fill(log, {"attached_gpus": len(gpus)})
    for gpu in gpus:
        fill(ElementTree.SubElement(log, "gpu", id=gpu["busId"]), xml_fields(gpu))
    ElementTree.indent(log, "\t")
    prolog = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
    return prolog + ElementTree.tostring(log, encoding="unicode")


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvidia-smi", description=__doc__, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-q", "--query", action="store_true")
    parser.add_argument("-x", "--xml-format", action="store_true")
    parser.add_argument("-i", "--id", help="indexes, UUIDs or bus ids, with commas between them")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    arguments = parser.parse_args()

    node = read_node()
    gpus = visible_gpus(node)
    if arguments.id:
        wanted = set(arguments.id.split(","))
        gpus = [gpu for gpu in gpus if wanted & {gpu["index"], gpu["uuid"], gpu["busId"]}]
    if not gpus:
        fail("No devices were found", 6)
    gpus = without_the_lost(gpus, stop=node.get("stopsAtLostGpu", False) and not arguments.list_gpus)
    if not (arguments.list_gpus or arguments.query or arguments.query_gpu):
        print(as_table(gpus, node["driver"]))
        return
    # Only the table shows ERR! for power: under driver 470, no other format is known to report it.
    gpus = [gpu | {"power": "61.50 W"} if gpu["power"] == "ERR!" else gpu for gpu in gpus]

    if arguments.list_gpus:
        print("\n".join(f"GPU {gpu['index']}: {gpu['product']} (UUID: {gpu['uuid']})" for gpu in gpus))
    elif arguments.query and arguments.xml_format:
        print(as_xml(gpus, node["driver"]))
    elif arguments.query_gpu:
        print(as_csv(gpus, arguments.query_gpu.split(","), arguments.format.split(",")))
    else:
        parser.error("the stand-in answers -q only with -x")


if __name__ == "__main__":
    main()
