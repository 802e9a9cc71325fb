"""The kit's parts, the most telling first: the command of each, and how its figures are read."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from gpu_kit.install import ROOT

# These mostly wait for Triton's compiler, and need little of the GPU, so they run side by side.
_KERNEL_TESTS = "reference or each_family"
# The `selftest` part makes the same call.
_SELFTEST = "test_the_selftest_passes"
_MOST_TEST_PROCESSES = 8


@dataclass(frozen=True)
class Context:
    on_gpu: bool
    quick: bool
    # The kit's temporary folder, and a file in it that the part may write its figures to.
    scratch: Path
    result: Path

    @property
    def device(self) -> str:
        """The chosen GPU is always the first that a part sees."""
        return "cuda:0" if self.on_gpu else "cpu"


@dataclass(frozen=True)
class Part:
    name: str
    summary: str
    # Its first word is a program of the kit's virtual environment.
    command: Callable[[Context], list[str]]
    # From its output so far, and the text of its result file.
    figures: Callable[[str, str], object]
    # On a CPU its command only shows that it could start.
    needs_gpu: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def gpu_test_files() -> list[Path]:
    """Other test files import what the kit does not carry, so pytest may not collect them."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [file for file in files if re.search(r"\bmark\.gpu\b", file.read_text(encoding="utf-8"))]


def _pytest(keywords: str, context: Context, *, parallel: bool) -> list[str]:
    command = ["python", "-m", "pytest", "-m", "gpu", "-k", keywords, "--durations=5", "--tb=short"]
    command += [f"--config-file={ROOT / 'pyproject.toml'}", f"--junit-xml={context.result}"]
    for plugin in ("pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin", "no:cacheprovider"):
        command += ["-p", plugin]
    if context.on_gpu:
        command.append("--verbose")
    if context.on_gpu and parallel:
        processes = min(len(os.sched_getaffinity(0)), _MOST_TEST_PROCESSES)
        command += [f"--numprocesses={processes}", "--dist=worksteal"]
    return [*command, *map(str, gpu_test_files())]


def _serving(benchmark: str, context: Context) -> list[str]:
    command = ["python", "-m", "benchmarks.gpu_serving", benchmark, f"--device={context.device}"]
    command += [f"--models={context.scratch / 'models'}", f"--json={context.result}"]
    return command + ["--quick"] * context.quick


def _tiles(context: Context) -> list[str]:
    return _benchmark("tiles", [f"--json={context.result}", *["--quick"] * context.quick], context)


def _benchmark(name: str, flags: list[str], context: Context) -> list[str]:
    return ["python", "-m", f"benchmarks.{name}", *(flags if context.on_gpu else ["--help"])]


def _step(context: Context) -> list[str]:
    flags = [f"--device={context.device}", f"--json={context.result}"]
    return _benchmark("gpu_step", flags + ["--model=Llama-3-8B"] * context.quick, context)


def _running_ahead(context: Context) -> list[str]:
    return _benchmark("host_work", [f"--device={context.device}"], context)


def _printed_table(output: str, _: str) -> object:
    """The cells of each line of a Markdown table, from its headings on."""
    return [line.split(" | ") for line in re.findall(r"^\| (?!---)(.*) \|$", output, re.MULTILINE)]


def _printed_json(output: str, _: str) -> object:
    whole = re.search(r"^\{$.*^\}$", output, re.MULTILINE | re.DOTALL)
    return json.loads(whole[0]) if whole else None


def _written_json(_: str, result: str) -> object:
    return json.loads(result) if result else None


def _selftest_rows(output: str, _: str) -> object:
    """A row is a verdict in 6 columns, a name in at least 47, and a result. Log lines have no such shape."""
    rows = re.findall(r"^(ok  |FAIL|    )  (\S.{45}\S*) (\S.*)\n", output, re.MULTILINE)
    verdicts = {"ok  ": True, "FAIL": False}
    return [
        {"name": name.strip(), "result": result, "passed": verdicts.get(word)} for word, name, result in rows
    ]


def _test_outcomes(_: str, result: str) -> object:
    if not result.endswith("</testsuites>"):
        return None
    outcomes: dict[str, list[str]] = {"passed": [], "failed": [], "skipped": []}
    for case in ElementTree.fromstring(result).iterfind(".//testcase[@name]"):
        marks = {child.tag for child in case}
        outcome = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        outcomes[outcome].append(f"{case.get('classname')}::{case.get('name')}")
    return {name: len(tests) for name, tests in outcomes.items()} | {"failures": outcomes["failed"]}


PARTS = {
    part.name: part
    for part in (
        Part(
            "doctor",
            "the driver, torch's build and the compiler",
            lambda _: ["hotseat", "doctor", "-o", "json"],
            _printed_json,
        ),
        Part(
            "selftest",
            "each kernel, graphs, sleep and wake",
            lambda context: ["hotseat-engine", "selftest", f"--device={context.device}"],
            _selftest_rows,
        ),
        Part(
            "swap",
            "two models that take turns over HTTP, and a killed worker",
            partial(_serving, "swap"),
            _written_json,
        ),
        Part(
            "throughput",
            "streams, greedy and with top-p, and long prompts",
            partial(_serving, "throughput"),
            _written_json,
        ),
        Part(
            "kernel-tests",
            "the gpu tests of kernels and of model families",
            partial(_pytest, _KERNEL_TESTS, parallel=True),
            _test_outcomes,
            needs_gpu=True,
            environment={"OMP_NUM_THREADS": "1"},
        ),
        Part(
            "engine-tests",
            "all other gpu tests",
            partial(_pytest, f"not ({_KERNEL_TESTS} or {_SELFTEST})", parallel=False),
            _test_outcomes,
            needs_gpu=True,
        ),
        Part("step", "layers and the sampler, each beside its floor", _step, _written_json, needs_gpu=True),
        Part(
            "running-ahead",
            "the time from step to step, beside the GPU's own",
            _running_ahead,
            _printed_table,
            needs_gpu=True,
        ),
        Part("tiles", "the time of each kernel's possible tiles", _tiles, _written_json, needs_gpu=True),
    )
}
