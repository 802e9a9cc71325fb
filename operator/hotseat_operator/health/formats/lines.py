"""Lines that stand alone: nvidia-smi's errors and warnings, its `-L` list, and the kernel's messages."""

import re

from hotseat_operator.health.reading import BUS_ID, UUID, Field, Reading

NOT_INSTALLED = "nvidia-smi is not installed"
# The GPU may be written as "GPU0000:C2:00.0", "GPU 0000:C2:00.0" or "GPU1: 0000:C2:00.0".
_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for GPU ?"
    rf"(?:(?P<index>\d{{1,3}})(?![\dA-F]):? ?)?(?P<bus>{BUS_ID})?"
    r"(?:: ?(?P<why>[A-Z][A-Za-z ]{0,40}))?",
    re.IGNORECASE,
)
_NOT_ALLOWED = re.compile(r"Insufficient Permissions|GPU access blocked")
_INFOROM = re.compile(rf"infoROM is corrupted at gpu ({BUS_ID})")
_LISTED = re.compile(rf"GPU (\d{{1,3}}): (.{{1,80}}?) \(UUID: ({UUID})\)")
_XID = re.compile(rf"Xid \((?:PCI:)?({BUS_ID})[^)]{{0,40}}\): (\d{{1,4}})\b,? ?(.{{0,300}})")
_BY_WHOM = re.compile(r"(pid=[^,]*, )?(name=[^,]*, )?")
_NAMED = re.compile(rf"NVRM: GPU at (?:PCI:)?({BUS_ID}): ({UUID})")
# These patterns are matched against the driver's messages joined together, because a message may span lines.
_GONE = {
    "it has fallen off the bus": re.compile(
        rf"GPU (?:at )?({BUS_ID})(?:: GPU| \(PCI ID: \S+\) installed in this system)? has fallen off the bus"
    ),
    "the driver cannot start it": re.compile(rf"GPU ({BUS_ID}): RmInitAdapter failed"),
}
_UNNAMED_LOSS = re.compile(r"GPU is lost\. +Reboot the system")
_NODE_FAULTS = {
    r"Driver/library version mismatch|NVRM: API mismatch": "driver/library version mismatch",
    r"t communicate with the NVIDIA driver|NVML: Driver Not Loaded": "the NVIDIA driver is not running",
    r"couldn.t find libnvidia-ml|NVML (Shared )?Library Not Found": "NVIDIA's management library is missing",
    r"nvidia-smi.?: (command )?not found|ommand.{1,14}nvidia-smi.? not found|command not found: nvidia-smi": (
        NOT_INSTALLED
    ),
    r"nvidia-smi.? is not recognized|nvidia-smi.{0,3}: executable file not": NOT_INSTALLED,
    r"(?m)No devices were found[.\s]{0,80}$": "no devices were found",
    r"NVRM: (RmInitAdapter failed|None of the NVIDIA devices were init)": "the driver cannot start a GPU",
    r"Failed to initialize NVML(: [A-Z][\w /]{0,60})?|NVIDIA-SMI has failed because[\w ]{0,80}": "{}",
    r"Unable to determine the number of GPUs[\w :]{0,40}": "{}",
}
# This matches the line prefixes of dmesg (plain, -r, -T and -x), of syslog and of /dev/kmsg.
_KERNEL_LOG = re.compile(
    r"NVRM: |^[ \t]{0,20}(<\d>)?\[( *\d+\.\d{6}|[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4})\] "
    r"|^kern +:\w+ *: |^.{0,120} kernel: |^\d,\d+,\d+,[-c+][^;\n]{0,20};",
    re.MULTILINE,
)


def parse_lost(text: str) -> list[Reading]:
    """The GPUs that nvidia-smi could not open."""
    if _UNNAMED_LOSS.search(text) and not _NO_HANDLE.search(text):
        return [Reading.of([(Field.LOST, "GPU is lost")])]
    return [
        Reading.of(
            [
                (Field.INDEX, match["index"] or ""),
                (Field.BUS_ID, match["bus"] or ""),
                (
                    Field.LOST,
                    f"nvidia-smi cannot get its handle ({(match['why'] or 'no cause given').strip()})",
                ),
            ]
        )
        for match in _NO_HANDLE.finditer(text)
        if not _NOT_ALLOWED.match(match["why"] or "")
    ]


def parse_listing(text: str) -> list[Reading]:
    fields = (Field.INDEX, Field.PRODUCT, Field.UUID)
    return [Reading.of(zip(fields, found, strict=True)) for found in _LISTED.findall(text)]


def parse_notices(text: str) -> list[Reading]:
    found = [(bus, Field.INFOROM, "corrupted") for bus in _INFOROM.findall(text)]
    found += [(bus, Field.UUID, uuid) for bus, uuid in _NAMED.findall(text)]
    found += [(bus, Field.XID, f"{xid} {_BY_WHOM.sub('', said, 1)}") for bus, xid, said in _XID.findall(text)]
    joined = " ".join(word for line in text.splitlines() for word in line.rpartition("NVRM: ")[2].split())
    found += [(bus, Field.LOST, how) for how, pattern in _GONE.items() for bus in pattern.findall(joined)]
    return [Reading.of([(Field.BUS_ID, bus), (field, value)]) for bus, field, value in found]


def parse_node_fault(text: str) -> str | None:
    for pattern, fault in _NODE_FAULTS.items():
        if match := re.search(pattern, text):
            return fault.format(match[0].strip())
    refused = (match["why"] for match in _NO_HANDLE.finditer(text) if _NOT_ALLOWED.match(match["why"] or ""))
    return next((f"nvidia-smi may not open a GPU ({why.strip()})" for why in refused), None)


def is_kernel_log(text: str) -> bool:
    return bool(_KERNEL_LOG.search(text))
