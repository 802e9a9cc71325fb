"""Saved output gets its verdicts, however it was saved or pasted."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotseat_operator.health.devices import device_of
from hotseat_operator.health.formats.paste import CUT_SHORT, decode, parse
from hotseat_operator.health.verdicts import findings, verdict
from tests.processes import ROOT

SAMPLES = {file.name: file.read_text() for file in Path(__file__).with_name("samples").iterdir()}
# Other people's captures, each with its verdict in expected.json. They are not part of the project.
CAPTURES = ROOT.parent / "shared" / "nvidia-smi"
EXPECTED = {
    "table.txt": "0 17 healthy, 1 2A faulty, 2 3D degraded, 3 3D degraded, 4 AB faulty",
    "query.txt": "0 17 healthy, 1 2A faulty, 2 3D faulty, 3 AB degraded",
    "report.xml": "0 17 faulty, 1 2A healthy, 2 3D faulty",
    "rows.csv": "0 17 healthy, 1 2A faulty, 2 3D degraded, 3 AB faulty",
    "query-fabric-not-up.txt": "0 18 healthy, 1 2A faulty, 2 3A faulty, 3 5D faulty",
    "table-uncorrected-ecc.txt": "0 00 healthy, 1 00 faulty",
    "kernel.txt": "- 17 healthy, - 2A degraded, - 3D faulty, - AB degraded, - C1 faulty, - E1 faulty",
}


def each_line(change):
    return lambda text: "\n".join(map(change, text.splitlines())).encode()


PASTES = {
    "as it is": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "blank lines": each_line(lambda line: line + "\n"),
    "indented": each_line(lambda line: "\t  " + line),
    "spaces squeezed": each_line(lambda line: " ".join(line.split())),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "quoted": each_line(lambda line: "> " + line),
    "coloured": lambda text: text.replace("ERR!", "\x1b[01;31mERR!\x1b[m").encode(),
    "in a message": lambda text: (
        f"Hi, café?\n```\nme@box:~$ nvidia-smi\n{text}me@box:~$ \n```\nThanks".encode("cp1252")
    ),
    "twice": lambda text: (text + text).encode(),
}


def verdicts(text):
    def summary(gpu):
        index, bus = "-" if gpu.index is None else gpu.index, gpu.bus_id[9:11] if gpu.bus_id else "-"
        return f"{index} {bus} {verdict(findings(gpu))}"

    return ", ".join(map(summary, parse(text).gpus))


def faulty(sighting):
    return [gpu for gpu in sighting.gpus if verdict(findings(gpu)) == "faulty"] if sighting else []


@pytest.mark.parametrize("name", EXPECTED)
def test_each_format_gets_its_verdicts_however_it_is_pasted(name):
    found = {how: verdicts(decode(paste(SAMPLES[name]))) for how, paste in PASTES.items()}
    assert found == dict.fromkeys(PASTES, EXPECTED[name])
    assert parse(SAMPLES[name]).node_fault is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" ".join(SAMPLES["table.txt"].splitlines()), EXPECTED["table.txt"]),
        (
            "\n".join(f"12:00:01 pod {line}" for line in SAMPLES["table.txt"].splitlines()),
            EXPECTED["table.txt"],
        ),
        (
            "| N/A   31C    P0   ERR! / 400W |      0MiB / 81251MiB |      0%      Default |\n" * 2,
            "- - faulty, - - faulty",
        ),
        ("ERR!  ERR!  ERR!     N/A / N/A     1MiB / 97887MiB", "- - faulty"),
        ("it shows ERR! / 250W", "- - faulty"),
        ("|   7  ERR!       On   | 00000000:91:00.0 Off |        ERR! |", "7 91 faulty"),
        (
            "| 0  Orin (nvgpu)  N/A | N/A  N/A |  N/A |\n| N/A N/A N/A  N/A /  N/A | Not Supported |",
            "0 - healthy",
        ),
        ("    GPU Recovery Action : None\n    GPU Recovery Action : Reset", "- - healthy, - - faulty"),
        ("Attached GPUs : 8\nGPU 00000000:07:00.0\n  Product Brand : GPU requires reset", "- 07 faulty"),
        ("GPU 00000000:07:00.0\n  GPU Recovery Action : No", "- 07 healthy"),
        ("GPU 0000:07:00.0\n  Retired Pages\n    Pending : Yes", "- 07 faulty"),
        ("<temperature><gpu_temp>GPU is lost</gpu_temp><gpu_te", "- - faulty"),
        (
            "$ nvidia-smi --query-gpu=index,pstate --format=csv,noheader\n3, P0\n4, [Unknown Error]",
            "3 - healthy, 4 - faulty",
        ),
        (
            "gpu_bus_id;remapped_rows.failure\n00000000:17:00.0;0\n00000000:2A:00.0;1",
            "0 17 healthy, 1 2A faulty",
        ),
        ("Index,PSTATE,Our note,\n3,[Unknown Error],rack 2,", "3 - faulty"),
        ("power.draw [W]\n[Unknown Error]\nme@box:~$ ", "0 - faulty"),
        ("GPU 0: NVIDIA L4 (UUID: GPU-11111111-2222-3333-4444-555555555555)", "0 - healthy"),
        ("WARNING: infoROM is corrupted at gpu 0000:0B:00.0", "- 0B degraded"),
        (
            "NVRM: The NVIDIA GPU 0000:01:00.0\n"
            "NVRM: (PCI ID: 10de:2204) installed in this system has\nNVRM: fallen off the bus",
            "- 01 faulty",
        ),
        ("[Mon Jan  6 10:00:00 2025] mpt3sas: No devices found", ""),
        ("| 1  Tesla T4  On | 0000:XX:00.0 Off | 0 |\n| N/A 34C P0 **ERR!** / 70W |", "1 - faulty"),
        ("Pending : Yes\nRemapping Failure Occurred : No", "- - faulty"),
        ("Attached GPUs : 8\nGPU 0000:8C:00.0\nGPU 0000:91:00.0", "0 8C healthy, 1 91 healthy"),
        ("Attached GPUs : 8\n[...]\nGPU 0000:8C:00.0\nGPU 0000:91:00.0", "- 8C healthy, - 91 healthy"),
        ("$ nvidia-smi -i 3 --query-gpu=pstate --format=csv\npstate\nP0\nAny ideas", "- - healthy"),
        ("timestamp, pstate\n2025/01/01 10:00:00.000, P0\n2025/01/01 10:00:01.000, P8", "0 - healthy"),
        (
            '<gpu id="0000:04:00.0"><process_name>Xid (0000:04:00): 79, No devices were found</process_name>',
            "- 04 healthy",
        ),
        ("[    0.000000] Linux version 6.8.0", ""),
    ],
)
def test_a_fragment_is_read_for_what_is_there(text, expected):
    assert (verdicts(text), parse(text).node_fault) == (expected, None)


@pytest.mark.parametrize(
    ("text", "fault", "expected"),
    [
        (
            "Unable to determine the device handle for GPU0000:C2:00.0: Unknown Error",
            CUT_SHORT,
            "- C2 faulty",
        ),
        (
            "Unable to determine the device handle for GPU 0000:1A:00.0: GPU is lost. Reboot",
            CUT_SHORT,
            "- 1A faulty",
        ),
        (
            "Unable to determine the device handle for GPU3: 0000:01:00.0: Not Found\nNo devices were found",
            "no devices",
            "3 01 faulty",
        ),
        (
            "Unable to determine the device handle for GPU 0000:1A:00.0: Insufficient Permissions",
            "may not open",
            "",
        ),
        ("Failed to initialize NVML: Driver/library version mismatch", "version mismatch", ""),
        ("Failed to initialize NVML: Unknown Error", "NVML: Unknown Error", ""),
        (
            "NVIDIA-SMI has failed because it couldn\u2019t communicate with the NVIDIA driver.",
            "not running",
            "",
        ),
        ("bash: nvidia-smi: command not found", "not installed", ""),
    ],
)
def test_an_error_line_blames_the_node_and_only_a_gpu_that_it_names(text, fault, expected):
    assert (fault in parse(text).node_fault, verdicts(text)) == (True, expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "npm ERR! code ENOENT\nnpm ERR! / oops",
        "index,name\n0,Ada\n1,Bob",
        "<html><b>ERR!</b></html>",
        "| 1 a | b |",
        "uuid: 7\nname: x\npower_limit: 20",
        "gpu_name, pid\nTesla T4, 1",
    ],
)
def test_other_text_is_not_such_output(text):
    assert parse(text) is None


LINES = [line for sample in SAMPLES.values() for line in sample.splitlines(keepends=True)]
SCRAPS = st.tuples(st.sampled_from(LINES), st.integers(0, 90), st.integers(0, 90))
FUZZ = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@FUZZ
@given(
    st.lists(
        st.sampled_from(LINES) | SCRAPS.map(lambda s: s[0][s[1] : s[1] + s[2]]) | st.text(max_size=6),
        max_size=30,
    ),
    st.binary(max_size=8),
)
def test_no_mixture_of_scraps_breaks_a_parser(scraps, noise):
    sighting = parse(decode(noise + "".join(scraps).encode()))
    for gpu in sighting.gpus if sighting else []:
        assert all(finding.remedy for finding in findings(gpu))
        assert gpu.bus_id is None or len(gpu.bus_id) == len("00000000:89:00.0")
        assert device_of(gpu) is None or gpu.uuid


@FUZZ
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_no_cut_puts_a_fault_on_a_gpu_that_has_none(name, data):
    text = SAMPLES[name]
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in "ab")
    # A row that is cut between `ERR!` and its cap of `N/A` is the one thing that cannot be told.
    blamed = {gpu.bus_id for gpu in faulty(parse(text[start:end]))} - {None, "00000001:3D:00.0"}
    assert blamed <= {gpu.bus_id for gpu in faulty(parse(text))}


def test_real_captures_get_their_verdicts():
    if not CAPTURES.is_dir():
        pytest.skip("the captures are not here")
    for name, expected in json.loads((CAPTURES / "expected.json").read_text()).items():
        for how in ("as it is", "UTF-16", "spaces squeezed"):
            sighting = parse(decode(PASTES[how]((CAPTURES / name).read_text())))
            assert expected["gpuCount"] in (None, len(sighting.gpus)), (name, how)
            assert bool(sighting.node_fault) == bool(expected["nodeFault"]), (name, how)
            if not expected["ambiguous"]:
                indexes = [gpu.index for gpu in faulty(sighting) if gpu.index is not None]
                found = (indexes, [gpu.bus_id for gpu in faulty(sighting)])
                assert found == (expected["faultyIndices"], expected["faultyBusIds"]), (name, how)
