"""Installs the kit's wheels into a virtual environment that also sees the machine's own packages."""

import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

from gpu_kit import CannotRun

# The kit's folder, or in a checkout the project's.
ROOT = Path(__file__).resolve().parent.parent
FROM_THE_MACHINE = ("torch", "triton", "transformers")
# These must match torch's CUDA, so the machine's own come first. All others are used as the kit pins them.
_ONLY_IF_MISSING = {"cuda_bindings", "cuda_pathfinder"}
# Settings that would change what is installed, what is tested, or what a server demands.
_DROPPED = ("PIP_", "PYTEST_", "PYTHON", "HOTSEAT_", "VLLM_", "OPENAI_", "TRITON_INTERPRET")


@dataclass(frozen=True)
class Installation:
    scratch: Path
    environment: dict[str, str]

    @property
    def python(self) -> Path:
        return self.scratch / "venv" / "bin" / "python"

    @property
    def packages(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.scratch / "venv"}))


def check_python() -> None:
    if missing := [name for name in FROM_THE_MACHINE if not util.find_spec(name)]:
        raise CannotRun(
            f"{sys.executable} has no {' and no '.join(missing)}, which the kit does not carry. "
            "Set PYTHON to a Python that has torch, triton and transformers."
        )


def install(scratch: Path) -> Installation:
    installation = Installation(scratch, environment_in(scratch, os.environ))
    (scratch / "tmp").mkdir()
    venv.create(scratch / "venv", symlinks=True)
    wheels = ROOT / "wheels"
    names = {wheel.name.partition("-")[0] for wheel in wheels.glob("*.whl")} - {"pip"}
    names -= {name for name in _ONLY_IF_MISSING if any(metadata.distributions(name=name))}
    command = [str(installation.python), f"{next(wheels.glob('pip-*.whl'))}/pip", "install", "--quiet"]
    command += ["--no-index", f"--find-links={wheels.as_uri()}", "--no-deps", "--no-compile", *sorted(names)]
    done = subprocess.run(command, env=installation.environment, capture_output=True, text=True)
    if done.returncode:
        raise CannotRun(
            f"cannot install the kit's wheels in {scratch}. They need glibc 2.31 or later, and the processor "
            f"that the kit was built for. pip says:\n{done.stdout}{done.stderr}"
        )
    # The kit's own folder is the first of these. `--system-site-packages` would miss the packages of a Python
    # that is itself in a virtual environment.
    folders = [os.path.realpath(folder) for folder in sys.path]
    lines = (f"import site; site.addsitedir({folder!a})\n" for folder in folders)
    (installation.packages / "machine.pth").write_text("".join(lines))
    return installation


def environment_in(scratch: Path, given: Mapping[str, str]) -> dict[str, str]:
    """Whatever a part writes goes into `scratch`, and whatever it sends stays on this machine."""
    kept = {name: value for name, value in given.items() if not name.startswith(_DROPPED)}
    defaults = {"TRITON_CACHE_DIR": str(scratch / "triton"), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    own = {
        "TMPDIR": str(scratch / "tmp"),
        "XDG_STATE_HOME": str(scratch / "state"),
        "HOTSEAT_KERNEL_CACHE": str(scratch / "kernels"),
        "HF_HOME": str(scratch / "hub"),
        "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUTF8": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_CACHE_DIR": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "no_proxy": "*",
        "NO_PROXY": "*",
    }
    return defaults | kept | own
