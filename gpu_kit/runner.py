"""Runs parts one after another. Each has a time limit, and leaves no process behind."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import psutil

from gpu_kit.install import Installation
from gpu_kit.parts import Context, Part
from gpu_kit.results import GOOD, Results
from hotseat_shared.linux.lineage import adopt_orphans

# With the time to end its processes, a part takes under eight minutes.
PART_SECONDS = 445.0
_INTERRUPT_SECONDS, _KILL_SECONDS, _POLL_SECONDS = 15.0, 10.0, 0.5


def run_parts(
    parts: list[Part],
    installation: Installation,
    results: Results,
    *,
    on_gpu: bool,
    quick: bool,
    limit: float = PART_SECONDS,
) -> bool:
    """Whether all passed. A failure does not keep the later ones from running."""
    # Engines start sessions of their own. As orphans they now become this process's children, and are found.
    adopt_orphans()
    statuses = {}
    for part in parts:
        context = Context(on_gpu, quick, installation.scratch, installation.scratch / f"{part.name}.result")
        statuses[part.name] = _run_part(part, context, installation, results, limit)
    results.log("\n" + "".join(f"{status:<10} {name}\n" for name, status in statuses.items()))
    return all(status in GOOD for status in statuses.values())


def _run_part(
    part: Part, context: Context, installation: Installation, results: Results, limit: float
) -> str:
    output, began = context.result.with_suffix(".output"), time.monotonic()
    started, shown = datetime.now(UTC).isoformat(timespec="seconds"), 0

    def publish(status: str) -> None:
        nonlocal shown
        printed = _text(output)
        results.log(printed[shown:])
        shown = len(printed)
        entry = {"status": status, "started": started, "seconds": round(time.monotonic() - began)}
        figures = part.figures(printed, _text(context.result))
        results.record(part.name, entry | {"quick": context.quick, "figures": figures})

    results.log(f"\n=== {part.name}: {part.summary}\n")
    status = "interrupted"
    try:
        with _started(part, context, installation, output) as process:
            while (code := _exit_status(process, _POLL_SECONDS)) is None and time.monotonic() - began < limit:
                publish("running")
        good = "skipped" if part.needs_gpu and not context.on_gpu else "passed"
        status = "timeout" if code is None else "failed" if code else good
    finally:
        publish(status)
        why = ", since it needs a GPU" if status == "skipped" else ""
        results.log(f"=== {part.name}: {status} after {time.monotonic() - began:.0f} s{why}\n")
    return status


@contextlib.contextmanager
def _started(
    part: Part, context: Context, installation: Installation, output: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """On the way out, all its processes are ended. It shares the kit's process group, and so its signals."""
    program, *arguments = part.command(context)
    with output.open("wb") as file:
        process = subprocess.Popen(
            [installation.python.with_name(program), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=installation.scratch,
            env=installation.environment | part.environment,
        )
    try:
        yield process
    finally:
        try:
            # An interrupt lets it print where it was, its servers' logs and its failures so far.
            process.send_signal(signal.SIGINT)
            _exit_status(process, _INTERRUPT_SECONDS)
        finally:
            _kill_descendants()


def _exit_status(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode


def _kill_descendants() -> None:
    """Waits for them too, since the next part needs their GPU memory."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=_POLL_SECONDS)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
