"""Each sign of trouble is found in every form that shows it, and what only resembles one is passed over."""

import pytest

from hotseat_operator.health.formats.paste import parse
from hotseat_operator.health.verdicts import findings, verdict

BUS_ID = "00000000:17:00.0"
# For each value: its place in the text of `-q`, its place in the XML, and its column in a CSV.
PLACES = {
    "state": ("Fabric/State", "fabric/state", "fabric.state"),
    "status": ("Fabric/Status", "fabric/status", "fabric.status"),
    "summary": ("Fabric/Health/Summary", "fabric/health/summary", "fabric.health.summary"),
    "bandwidth": ("Fabric/Health/Bandwidth", "fabric/health/bandwidth", "fabric.health.bandwidth"),
    **{
        name: (f"Fabric/Health/{text}", f"fabric/health/{name}", f"fabric.health.{name}")
        for name, text in {
            "route_unhealthy": "Route Unhealthy",
            "route_recovery_in_progress": "Route Recovery in progress",
            "access_timeout_recovery": "Access Timeout Recovery",
            "incorrect_configuration": "Incorrect Configuration",
        }.items()
    },
    **{
        f"{span}_{name}": (
            f"ECC Errors/{span.title()}/{text}",
            f"ecc_errors/{span}/{xml}",
            f"ecc.errors.{column.format(span)}",
        )
        for span in ("volatile", "aggregate")
        for name, (text, xml, column) in {
            "dram": ("DRAM Uncorrectable", "dram_uncorrectable", "uncorrected.{}.dram"),
            "sram": ("SRAM Uncorrectable", "sram_uncorrectable", "uncorrected.{}.sram"),
            "secded": (
                "SRAM Uncorrectable SEC-DED",
                "sram_uncorrectable_secded",
                "uncorrected.{}.sram.secded",
            ),
            "corrected": ("DRAM Correctable", "dram_correctable", "corrected.{}.dram"),
            "single_bit": ("Single Bit/Total", "single_bit/total", "corrected.{}.total"),
            "double_bit": ("Double Bit/Total", "double_bit/total", "uncorrected.{}.total"),
        }.items()
    },
    "threshold": (
        "ECC Errors/Aggregate/SRAM Threshold Exceeded",
        "ecc_errors/aggregate/sram_threshold_exceeded",
        "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded",
    ),
    "unrepairable": ("ECC Errors/Unrepairable Memory", "ecc_errors/unrepairable_memory", None),
    "remapped": (
        "Remapped Rows/Uncorrectable Error",
        "remapped_rows/remapped_row_unc",
        "remapped_rows.uncorrectable",
    ),
    "retired_single": (
        "Retired Pages/Single Bit ECC",
        "retired_pages/multiple_single_bit_retirement/retired_count",
        "retired_pages.single_bit_ecc.count",
    ),
    "retired_double": (
        "Retired Pages/Double Bit ECC",
        "retired_pages/double_bit_retirement/retired_count",
        "retired_pages.double_bit.count",
    ),
    "mode": ("Compute Mode", "compute_mode", "compute_mode"),
    "heat": ("Temperature/GPU Current Temp", "temperature/gpu_temp", None),
    "limit": ("Temperature/GPU Max Operating Temp", "temperature/gpu_temp_max_gpu_threshold", None),
    "memory_heat": ("Temperature/Memory Current Temp", "temperature/memory_temp", None),
    "memory_limit": ("Temperature/Memory Max Operating Temp", "temperature/gpu_temp_max_mem_threshold", None),
    "checksum": (None, None, "inforom.checksum_validation"),
}
JOINED = {"state": "Completed", "status": "Success"}


def nested(places):
    root = {}
    for place, value in places.items():
        *sections, name = place.split("/")
        section = root
        for heading in sections:
            section = section.setdefault(heading, {})
        section[name] = value
    return root


def as_text(section, indent="    "):
    return "".join(
        f"{indent}{name}\n{as_text(value, indent + '    ')}"
        if isinstance(value, dict)
        else f"{indent}{name:<34}: {value}\n"
        for name, value in section.items()
    )


def as_xml(section):
    return "".join(
        f"<{name}>{as_xml(value) if isinstance(value, dict) else value}</{name}>\n"
        for name, value in section.items()
    )


def forms(values):
    """One GPU's output, in each form that has these values."""
    text, xml, row = ({PLACES[name][form]: str(value) for name, value in values.items()} for form in range(3))
    if None not in text:
        yield f"GPU {BUS_ID}\n{as_text(nested(text))}"
        yield f'<gpu id="{BUS_ID}">{as_xml(nested(xml))}</gpu>'
    if None not in row:
        yield f"{', '.join(row)}\n{', '.join(row.values())}"
        command = f"$ nvidia-smi --query-gpu=index,{','.join(row)} --format=csv,noheader"
        yield f"{command}\n0, {', '.join(row.values())}"


def reasons(text):
    return [[finding.reason for finding in findings(gpu)] for gpu in parse(text).gpus]


@pytest.mark.parametrize(
    ("values", "expected", "reason"),
    [
        ({"state": "In Progress", "status": "N/A"}, "faulty", "FabricNotJoined"),
        ({"state": "Not Started"}, "faulty", "FabricNotJoined"),
        ({"state": "Completed", "status": "Insufficient Resources"}, "faulty", "FabricError"),
        ({"state": "Completed", "status": "[Unknown Error]"}, "faulty", "FabricError"),
        (JOINED | {"summary": "Unhealthy"}, "faulty", "FabricError"),
        (JOINED | {"route_unhealthy": "True"}, "faulty", "FabricError"),
        (JOINED | {"summary": "Limited Capacity"}, "degraded", "FabricDegraded"),
        (JOINED | {"bandwidth": "Degraded"}, "degraded", "FabricDegraded"),
        (JOINED | {"route_recovery_in_progress": "True"}, "degraded", "FabricDegraded"),
        (JOINED | {"access_timeout_recovery": "True"}, "degraded", "FabricDegraded"),
        (JOINED | {"incorrect_configuration": "No Partition"}, "degraded", "FabricDegraded"),
        ({"volatile_dram": 1, "aggregate_dram": 9}, "faulty", "UncorrectedECC"),
        ({"volatile_sram": 12}, "faulty", "UncorrectedECC"),
        ({"volatile_secded": 2}, "faulty", "UncorrectedECC"),
        ({"volatile_single_bit": 0, "volatile_double_bit": 2}, "faulty", "UncorrectedECC"),
        ({"threshold": "Yes"}, "faulty", "MemoryFailed"),
        ({"unrepairable": "Yes"}, "faulty", "MemoryFailed"),
        ({"retired_single": 30, "retired_double": 30}, "degraded", "ManyRetiredPages"),
        ({"mode": "Prohibited"}, "faulty", "ComputeProhibited"),
        ({"mode": "Exclusive_Process"}, "degraded", "ExclusiveProcess"),
        ({"heat": "91 C", "limit": "85 C"}, "degraded", "Overheated"),
        ({"memory_heat": "96 C", "memory_limit": "95 C"}, "degraded", "Overheated"),
        ({"checksum": "invalid"}, "degraded", "InfoROMCorrupted"),
    ],
    ids=str,
)
def test_a_sign_of_trouble_is_found_in_every_form_and_has_a_remedy(values, expected, reason):
    for text in forms(values):
        (gpu,) = parse(text).gpus
        (finding,) = findings(gpu)
        assert (verdict([finding]), finding.reason, bool(finding.remedy)) == (expected, reason, True), text


@pytest.mark.parametrize(
    "values",
    [
        dict.fromkeys([name for name, places in PLACES.items() if all(places)], "N/A"),
        {"state": "Not Supported", "status": "Success"},
        {"state": "N/A", "status": "Unknown Error"},
        {"state": "Completed", "status": "[Insufficient Permissions]"},
        {"state": "Completed", "status": "Succ"},
        JOINED | {"summary": "Healthy", "bandwidth": "Full", "route_unhealthy": "False"},
        JOINED | {"incorrect_configuration": "None", "route_recovery_in_progress": "False"},
        {"volatile_dram": 0, "volatile_corrected": 40, "aggregate_dram": 7, "threshold": "No", "remapped": 4},
        {
            "volatile_single_bit": 5,
            "volatile_double_bit": 0,
            "aggregate_single_bit": 9,
            "aggregate_double_bit": 7,
        },
        {"retired_single": 40, "retired_double": 3, "mode": "Default"},
        {"heat": "85 C", "limit": "85 C", "memory_heat": "90 C", "memory_limit": "95 C"},
        {"heat": "40 C", "limit": "0 C", "memory_heat": "40 C", "memory_limit": "-2 C"},
    ],
)
def test_no_fabric_lifetime_counts_and_corrected_errors_raise_no_alarm(values):
    for text in forms(values):
        assert reasons(text) == [[]], text


@pytest.mark.parametrize(
    ("errors", "mode", "expected"),
    [
        ("0", "Default", []),
        ("Off", "Default", []),
        ("N/A", "Default", []),
        ("1024", "Default", ["UncorrectedECC"]),
        ("0", "Prohibited", ["ComputeProhibited"]),
        ("0", "E. Process", ["ExclusiveProcess"]),
    ],
)
def test_the_table_shows_uncorrected_errors_and_the_compute_mode(errors, mode, expected):
    first = f"|   0  Tesla T4   On  | {BUS_ID} Off | {errors:>20} |"
    assert reasons(f"{first}\n| N/A  34C  P0  26W / 70W | 0MiB / 15360MiB |  0% {mode:>12} |") == [expected]


def test_a_mig_devices_errors_count_against_its_own_gpu():
    gpus = [f"|   {at}  NVIDIA A100  On | 00000000:1{at}:00.0 Off |   On |" for at in range(2)]
    devices = [
        f"|  {at}    1   0   0  |  45MiB / 40448MiB | 46   {at * 3} |  3  0  3  0  3 |" for at in range(2)
    ]
    assert reasons("\n".join(gpus + devices)) == [[], ["UncorrectedECC"]]


def test_the_fabric_sections_that_grep_leaves_are_one_gpu_each():
    sections = [("Completed", "Success"), ("In Progress", "N/A"), ("Completed", "Timeout")]
    text = "--\n".join(as_text({"Fabric": {"State": state, "Status": status}}) for state, status in sections)
    assert reasons(text) == [[], ["FabricNotJoined"], ["FabricError"]]
