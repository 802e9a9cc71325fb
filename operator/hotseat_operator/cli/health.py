"""`hotseat health`: one reading's verdicts, for this machine or for saved output."""

import asyncio
import json
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from hotseat_operator.api.fields import seconds
from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.cli.console import fail
from hotseat_operator.cli.tables import add_row, new_table
from hotseat_operator.health.devices import product_of
from hotseat_operator.health.finding import Finding
from hotseat_operator.health.formats import paste
from hotseat_operator.health.probe import Prober
from hotseat_operator.health.reading import Reading, Sighting
from hotseat_operator.health.verdicts import findings, node_remedy, verdict

_UNREADABLE_INPUT = 2
_STYLES = {"healthy": "green", "degraded": "yellow", "faulty": "bold red"}


def health(file: Path | None, *, as_json: bool) -> int:
    """Prints the verdicts, and returns the exit status: 1 if a GPU or the node is faulty, and otherwise 0."""
    sighting = _read(file) if file else asyncio.run(Prober(seconds(HealthSettings().probe_timeout)).probe())
    judged = [(gpu, findings(gpu)) for gpu in sighting.gpus]
    if as_json:
        fault = sighting.node_fault
        gpus = [_described(gpu, found) for gpu, found in judged]
        print(
            json.dumps(
                {"gpus": gpus, "nodeFault": fault, "nodeRemedy": fault and node_remedy(fault)}, indent=2
            )
        )
    else:
        _show(judged, sighting.node_fault)
    return int(bool(sighting.node_fault) or any(verdict(found) == "faulty" for _, found in judged))


def _read(file: Path) -> Sighting:
    name = "standard input" if str(file) == "-" else str(file)
    try:
        text = paste.decode(sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes())
    except OSError as error:
        fail(f"cannot read {name}: {error.strerror}", status=_UNREADABLE_INPUT)
    if (sighting := paste.parse(text)) is None:
        what = "does not look like nvidia-smi's output or a kernel log" if text.strip() else "is empty"
        forms = "nvidia-smi (plain, -q, -q -x, or --query-gpu as CSV with its header) or dmesg"
        fail(f"{name} {what}. Give the output of {forms}.", status=_UNREADABLE_INPUT)
    return sighting


def _described(gpu: Reading, found: list[Finding]) -> dict[str, object]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "busId": gpu.bus_id,
        "product": product_of(gpu),
        "verdict": verdict(found),
        "reasons": [finding.message for finding in found],
        "remedy": found[0].remedy if found else None,
    }


def _show(judged: list[tuple[Reading, list[Finding]]], node_fault: str | None) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    table, remedies = new_table("GPU", "BUS ID", "PRODUCT", "VERDICT", "EVIDENCE"), dict[str, list[str]]()
    for gpu, found in judged:
        index = "-" if gpu.index is None else str(gpu.index)
        evidence = "\n".join(finding.message for finding in found)
        shown = Text(verdict(found), _STYLES[verdict(found)])
        add_row(table, index, gpu.bus_id or "-", product_of(gpu) or "-", shown, evidence or "-")
        if found:
            name = index if gpu.index is not None else gpu.bus_id or gpu.uuid or "(unnamed)"
            remedies.setdefault(found[0].remedy, []).append(name)
    notes = [f"GPU {', '.join(dict.fromkeys(names))}: {remedy}" for remedy, names in remedies.items()]
    if node_fault:
        notes.append(f"Node fault: {node_fault}. {node_remedy(node_fault)}")
    if judged:
        console.print(table, *([""] if notes else []))
    elif not notes:
        notes.append("This kernel log tells of no GPU error.")
    for line in notes:
        console.print(Text(line), soft_wrap=True)
