"""Prints what the installed torch and Triton can do, for `hotseat doctor`. It opens no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import msgspec
import torch

from hotseat_engine.contract import Toolchain


def built_capabilities() -> list[int]:
    """Returns the compute capabilities that torch has code for, such as 75 for sm_75."""
    # torch's public list is empty unless CUDA starts.
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return sorted({int(number) for number in re.findall(r"_(\d+)", flags or "")})


def _compiler_fault() -> str | None:
    """Returns why Triton could not build its launcher, a Python extension, or None if it could."""
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "there is no gcc or clang"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "launcher.c")
        source.write_text("#include <Python.h>\n")
        include = f"-I{sysconfig.get_path('include')}"
        command = [compiler, str(source), "-shared", "-fPIC", include, "-o", f"{source}.so"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"{compiler}: {error.strerror}"
    errors = [line.partition("error: ")[2] for line in done.stderr.splitlines() if "error: " in line]
    return next(iter(errors), f"{compiler} ended with status {done.returncode}") if done.returncode else None


if __name__ == "__main__":
    # This is imported late, since a worker imports this module too, and can serve without Triton.
    import triton

    found = Toolchain(
        str(torch.__version__),
        torch.version.cuda,
        built_capabilities(),
        triton.__version__,
        _compiler_fault(),
    )
    print(msgspec.json.encode(found).decode())
