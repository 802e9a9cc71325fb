"""Counts the launches, bytes and instructions of a GPU's step, for real models' shapes and without a GPU.

With a GPU's `--device` it also times each layer and the sampler, beside the floor that the GPU sets.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_step.floors import Floor, layer_floor, step_floor
from benchmarks.gpu_step.instructions import instructions_of
from benchmarks.gpu_step.sampler import SAMPLINGS, sampler
from benchmarks.gpu_step.steps import ATTENTION_BATCHES, BATCHES, CONFIGS, spec_of, step_launches
from benchmarks.gpu_step.timing import layer_seconds, queued_seconds
from hotseat_engine.selftest.kernel_rows import Ceilings
from hotseat_engine.selftest.loads import Sizes
from tests.standins.counting import counted

# Each figure's heading, and its unit in the table.
COLUMNS = {
    "launches": ("Launches", 1),
    "floorBytes": ("Floor, MB", 1e6),
    "operandBytes": ("Operands, MB", 1e6),
    "floorOperations": ("GFLOP", 1e9),
    "seconds": ("Time, µs", 1e-6),
    "floorSeconds": ("Floor, µs", 1e-6),
}


class Report:
    """Prints each row as it comes, and keeps the rows and the compiled kernels that they have launched."""

    def __init__(self, device, compiling, file):
        major, minor = torch.cuda.get_device_capability() if device else (9, 0)
        self.device, self.options = device, {"capability": 10 * major + minor, "compiling": compiling}
        self._file, self._rows, self._kernels = file, [], {}
        self._ceilings = Ceilings.of(Sizes(), torch.bfloat16, device) if device else None
        self._columns = list(COLUMNS)[: None if device else -2]
        table("Work", *(COLUMNS[column][0] for column in self._columns))

    def add(self, name, launches, floor, seconds=None):
        row = {
            "name": name,
            "launches": len(launches),
            "floorBytes": floor.moved,
            "operandBytes": sum(launch.moved for launch in launches),
            "floorOperations": floor.operations,
            "seconds": seconds,
            "floorSeconds": self._ceilings and self._ceilings.floor(floor),
        }
        line(name, *(shown(row[column], COLUMNS[column][1]) for column in self._columns))
        self._rows.append(row)
        for launch in launches:
            if launch.compiled:
                self._kernels.setdefault(launch.compiled.hash, (launch.compiled, name))
        if self._file:
            self._file.with_suffix(".draft").write_text(json.dumps(self._rows))
            self._file.with_suffix(".draft").replace(self._file)

    def print_instructions(self):
        print()
        table("Kernel", "First launched for", "Warps", "Instructions", "In its longest loop")
        for kernel, name in self._kernels.values():
            line(f"`{kernel.name}`", name, kernel.metadata.num_warps, *instructions_of(kernel))


def shown(figure, unit):
    if figure is None:
        return ""
    return f"{figure / unit:,.0f}" if unit == 1 or figure >= 10 * unit else f"{figure / unit:.1f}"


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings):
    line(*headings)
    line(*["---"] * len(headings))


def add_step(report, model, name, batch):
    spec = spec_of(model)
    launches, by_layer = step_launches(spec, *batch, **report.options)
    times = layer_seconds(spec, batch, report.device) if report.device else {}
    # The first layer of a kind also makes what the others share.
    for layer, index in {layer: index for index, layer in enumerate(spec.layers)}.items():
        title = f"{model}, {name}: a layer with {type(layer.mixer).__name__}"
        report.add(title, by_layer[index], layer_floor(spec, index, batch), times.get(layer))
    report.add(f"{model}, {name}: the whole step", launches, step_floor(spec, batch))


def add_sampler(report, name, rows):
    logits, run = sampler(name, rows, "meta")
    with counted(**report.options) as launches:
        run()
    seconds = queued_seconds(sampler(name, rows, report.device)[1]) if report.device else None
    report.add(f"Sampling {rows}: {name}", launches, Floor(logits.nbytes), seconds)


def main(words=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_step", description=__doc__)
    flag = parser.add_argument
    flag("--model", action="append", choices=CONFIGS, help="default: all")
    flag("--instructions", action="store_true", help="also compile, for sm_90 or --device. It is slow")
    flag("--device", type=torch.device, help="the GPU to time on, such as cuda:0")
    flag("--json", type=Path, help="also write the rows to this file, as they come")
    given = parser.parse_args(words)
    if given.device:
        if given.device.type != "cuda" or (given.device.index or 0) >= torch.cuda.device_count():
            parser.error(f"torch sees no GPU {given.device}. Leave out --device to count without timing")
        torch.cuda.set_device(given.device.index or 0)
    report = Report(given.device, given.instructions, given.json)
    for name in SAMPLINGS:
        for rows in (1, 128):
            add_sampler(report, name, rows)
    for index, model in enumerate(given.model or CONFIGS):
        for name, batch in (BATCHES if index else BATCHES | ATTENTION_BATCHES).items():
            add_step(report, model, name, batch)
    if given.instructions:
        report.print_instructions()
    print(flush=True)
    splits = [sys.executable, "-m", "benchmarks.gpu_step.splits"]
    subprocess.run(splits, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":
    main()
