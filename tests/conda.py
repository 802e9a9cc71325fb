"""Installs the servers that tests need from conda-forge, once for each machine."""

import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotseat-tests" / "conda"


def installed(package):
    """The folder of the package's programs."""
    prefix = _CACHE / package
    with FileLock(_CACHE / "lock"):
        if not (prefix / "installed").exists():
            assert shutil.which("micromamba"), (
                f"this test installs {package} with micromamba; put that on PATH"
            )
            create = [
                "micromamba",
                "create",
                "--yes",
                "--quiet",
                "--channel=conda-forge",
                f"--prefix={prefix}",
            ]
            subprocess.run([*create, f"--root-prefix={_CACHE / 'root'}", package], check=True)
            (prefix / "installed").touch()
    return prefix / "bin"
