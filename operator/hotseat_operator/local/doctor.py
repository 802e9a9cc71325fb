"""`hotseat doctor` for one machine: its driver, its GPUs, torch's build and Triton's compiler."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hotseat_engine.contract import FAST_CAPABILITY, Toolchain
from hotseat_operator.api.views.checks import FIRST_DRIVER, Check, driver_check
from hotseat_operator.health.verdicts import node_remedy

_SMI_SECONDS, _IMPORT_SECONDS = 30, 300
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class _NoAnswer(Exception):
    pass


def check_machine() -> list[Check]:
    """Runs the checks. On a machine without a GPU, the lack of what only a GPU needs is a warning."""
    try:
        toolchain = read_toolchain()
    except (_NoAnswer, msgspec.DecodeError) as error:
        advice = "Install Hotseat with the extra [engine]: in a checkout, pip install '.[engine]'"
        toolchain, unusable = None, Check.failed("torch", f"the engine cannot load it ({error}). {advice}")
    driver, has_gpus = _driver(toolchain)
    gpus = list(_capabilities(toolchain)) if has_gpus else []
    if toolchain is None:
        return [driver, *gpus, unusable]
    return [driver, _torch(toolchain, has_gpus=has_gpus), _compiler(toolchain, has_gpus=has_gpus), *gpus]


def read_toolchain() -> Toolchain:
    """Asks a process of its own, since the operator's package never imports torch."""
    command = [sys.executable, "-P", "-m", "hotseat_engine.worker.devices.toolchain"]
    return msgspec.json.decode(_output(command, _IMPORT_SECONDS), type=Toolchain)


def _driver(toolchain: Toolchain | None) -> tuple[Check, bool]:
    """Returns the driver's check, and whether nvidia-smi lists any GPU."""
    try:
        version = _query("driver_version")[0][0]
    except FileNotFoundError:
        if _has_nvidia_card():
            return Check.failed(
                "driver", "this machine has an NVIDIA GPU, and no nvidia-smi. Install NVIDIA's driver."
            ), False
        advice = "For a GPU, install NVIDIA's driver, or check how this container is given its GPUs."
        return Check.warning("driver", f"there is no nvidia-smi, so models run on the CPU. {advice}"), False
    except _NoAnswer as error:
        return Check.failed("driver", f"nvidia-smi fails: {error}. {node_remedy(str(error))}"), False
    cuda = int(toolchain.cuda.partition(".")[0]) if toolchain and toolchain.cuda else max(FIRST_DRIVER)
    return driver_check("this machine", version, cuda, "torch's"), True


def _torch(toolchain: Toolchain, *, has_gpus: bool) -> Check:
    if toolchain.cuda:
        return Check.ok("torch", f"torch {toolchain.torch} is built for CUDA {toolchain.cuda}")
    message = f"torch {toolchain.torch} is built without CUDA. For a GPU, install a CUDA build of it."
    return (Check.failed if has_gpus else Check.warning)("torch", message)


def _compiler(toolchain: Toolchain, *, has_gpus: bool) -> Check:
    if toolchain.compiler_fault is None:
        return Check.ok("compiler", f"Triton {toolchain.triton} can build its launcher")
    message = (
        f"Triton cannot build its launcher ({toolchain.compiler_fault}), so a GPU would serve on the slow "
        "reference kernels. Install gcc and Python's headers (on Debian: gcc libc6-dev python3-dev), "
        "or set CC."
    )
    return (Check.failed if has_gpus else Check.warning)("compiler", message)


def _capabilities(toolchain: Toolchain | None) -> Iterator[Check]:
    name = "compute capability"
    try:
        gpus = [
            (index, product, round(10 * float(version)))
            for index, version, product in _query("index", "compute_cap", "name")
        ]
    except (_NoAnswer, ValueError) as error:
        yield Check.warning(name, f"nvidia-smi does not give it ({error}). Run `hotseat health`.")
        return
    oldest = min(toolchain.capabilities, default=0) if toolchain else 0
    for index, product, capability in gpus:
        gpu = f"GPU {index}, {product}, is sm_{capability}"
        if capability < oldest:
            advice = "Install a build of torch for an earlier CUDA, or use a newer GPU."
            yield Check.failed(name, f"{gpu}, and this torch has code only from sm_{oldest} on. {advice}")
        elif capability < FAST_CAPABILITY:
            slow = "It serves in float16 on the slow reference kernels"
            yield Check.warning(name, f"{gpu}. {slow}; for speed, use sm_{FAST_CAPABILITY} or later.")
        else:
            yield Check.ok(name, gpu)


def _query(*fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    if not (lines := _output(command, _SMI_SECONDS).strip().splitlines()):
        raise _NoAnswer("it printed nothing")
    return [line.split(", ", len(fields) - 1) for line in lines]


def _output(command: list[str], seconds: float) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise _NoAnswer(f"no answer within {seconds} s") from None
    if done.returncode:
        said = done.stderr.strip().splitlines()[-1:] or done.stdout.strip().splitlines()[:1]
        raise _NoAnswer(said[0].rstrip(".")[:300] if said else f"exit status {done.returncode}")
    return done.stdout


def _has_nvidia_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
