"""The kit's `run`: reads its arguments, installs the kit, finds the device, and runs the parts."""

import argparse
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from gpu_kit import CannotRun
from gpu_kit.install import ROOT, Installation, check_python, install
from gpu_kit.parts import PARTS
from gpu_kit.results import Results

_DESCRIBE_SECONDS = 120


def main() -> None:
    given = arguments(sys.argv[1:])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(0 if _run(given) else 1)
    except CannotRun as error:
        print(f"run: error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(f"run: interrupted. What was measured is in {given.out}.", file=sys.stderr)
        sys.exit(130)


def arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run",
        description="Checks and times Hotseat on this machine, with $PYTHON or else python3.",
        epilog="parts:\n" + "\n".join(f"  {part.name:<15}{part.summary}" for part in PARTS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    flag = parser.add_argument
    flag("--device", metavar="D", type=_device, help="cuda:N, a GPU's UUID or cpu (default: cuda:0)")
    flag("--quick", action="store_true", help="fewer rounds and loads, and on a CPU a tiny model")
    flag("--out", metavar="DIR", type=Path, default=Path("gpu-kit-results"), help="default: %(default)s")
    flag("parts", metavar="PART", nargs="*", help="default: all, in the order below")
    given = parser.parse_intermixed_args(words)
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    return given


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?|GPU-[0-9a-fA-F-]{36}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cuda:N, a GPU's UUID or cpu")
    return "cuda:0" if text == "cuda" else text


def _run(given: argparse.Namespace) -> bool:
    check_python()
    _check_loopback()
    results = Results(given.out.resolve())
    with tempfile.TemporaryDirectory(prefix="hotseat-kit-", ignore_cleanup_errors=True) as scratch:
        results.log(f"installing the kit in {scratch}, for {sys.executable}\n")
        installation = install(Path(scratch))
        machine = _describe(installation, given.device or "cuda:0")
        results.describe(machine)
        results.log(json.dumps(machine, indent=2) + "\n")
        # With no device named, the others stay visible, for the test that needs two.
        if given.device:
            installation.environment["CUDA_VISIBLE_DEVICES"] = (
                machine["card"]["uuid"] if machine["card"] else ""
            )

        # The runner needs psutil and Hotseat, which have only now been installed.
        sys.path.insert(0, str(installation.packages))
        from gpu_kit.runner import run_parts

        parts = [PARTS[name] for name in dict.fromkeys(given.parts or PARTS)]
        passed = run_parts(parts, installation, results, on_gpu=bool(machine["card"]), quick=given.quick)
    print(f"The figures are in {results.figures_file}, and the log is in {results.log_file}.")
    return passed


def _check_loopback() -> None:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=10).close()
    except OSError as error:
        raise CannotRun(
            f"the kit's servers need 127.0.0.1, which does not work ({error}). Try `ip link set lo up`."
        ) from None


def _describe(installation: Installation, device: str) -> dict[str, Any]:
    file = installation.scratch / "machine.json"
    command = [str(installation.python), "-P", "-m", "gpu_kit.machine", device, str(file)]
    try:
        done = subprocess.run(
            command, env=installation.environment, capture_output=True, text=True, timeout=_DESCRIBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise CannotRun(f"torch did not find {device} in {_DESCRIBE_SECONDS} s. Check nvidia-smi.") from None
    if done.returncode:
        raise CannotRun(done.stderr.strip() or f"loading torch ended with status {done.returncode}")
    machine: dict[str, Any] = json.loads(file.read_text())
    machine["versions"]["commit"] = (ROOT / "commit.txt").read_text().strip() or None
    return machine
