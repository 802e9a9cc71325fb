"""Writes the kit into dist/gpu-kit/: Hotseat's wheel, those that a torch machine lacks, and the checks."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

from gpu_kit.install import FROM_THE_MACHINE, ROOT

PYTHONS = ("3.11", "3.12")
LARGEST = 60 * 2**20
# llguidance has no wheel for an earlier glibc than 2.31.
_GLIBC_MINORS = range(17, 32)
# The machine has torch, triton and transformers, which bring the others.
_ON_THE_MACHINE = {
    *FROM_THE_MACHINE,
    "filelock",
    "huggingface-hub",
    "jinja2",
    "numpy",
    "pyyaml",
    "safetensors",
    "tokenizers",
    "tqdm",
}
# No part talks to a cluster or sends an image's file, and without llvmlite a CPU uses the reference kernels.
_UNUSED = {"kopf", "kubernetes", "llvmlite", "pillow"}
# Nor does any reach a bucket, PostgreSQL or a collector of traces.
_UNUSED |= {"obstore", "psycopg", "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"}
_TEST_TOOLS = ["hypothesis", "openai", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
_FOLDERS = ("gpu_kit", "benchmarks", "tests")


def carried() -> list[str]:
    """A new dependency of Hotseat's is carried too, with no change here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["engine"]]
    own = [each for each in needed if Requirement(each).name not in _ON_THE_MACHINE | _UNUSED]
    return [*own, *_TEST_TOOLS, f"pip=={version('pip')}"]


def build(kit: Path, processor: str) -> None:
    """A build that fails leaves no kit, so that an outdated one is never taken for it."""
    shutil.rmtree(kit, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "kit")
        (draft / "wheels").mkdir(parents=True)
        for wheel in _fetch_wheels(Path(scratch, "wheels"), processor):
            wheel.replace(draft / "wheels" / wheel.name)
        (draft / "wheels" / "pythons.txt").write_text("".join(f"{python}\n" for python in PYTHONS))
        for folder in _FOLDERS:
            shutil.copytree(ROOT / folder, draft / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        (draft / "gpu_kit" / "run").replace(draft / "run")
        for file in ("pyproject.toml", "LICENSE", "docs/reference/gpu-kit.md"):
            shutil.copy(ROOT / file, draft)
        (draft / "commit.txt").write_text(_commit())
        size = checked_size(draft)
        shutil.copytree(draft, kit)
    print(f"{kit}: {size / 2**20:.1f} MiB")


def checked_size(kit: Path) -> int:
    sizes = {file: file.stat().st_size for file in kit.rglob("*") if file.is_file()}
    if (size := sum(sizes.values())) >= LARGEST:
        sys.exit(
            f"the kit takes {size / 2**20:.1f} MiB, and must stay under {LARGEST // 2**20}. Its largest file "
            f"is {max(sizes, key=sizes.__getitem__).name}. Leave it out in gpu_kit/build.py, if you can."
        )
    return size


def _fetch_wheels(folder: Path, processor: str) -> list[Path]:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    download = ["download", "--only-binary=:all:", f"--constraint={ROOT / 'constraints.txt'}", *carried()]
    download += [f"--platform={tag}_{processor}" for tag in tags]
    jobs = [[*download, f"--python-version={python}", f"--dest={folder / python}"] for python in PYTHONS]
    jobs.append(["wheel", "--no-deps", f"--wheel-dir={folder / 'own'}", str(ROOT)])
    # SQLAlchemy's one wheel in pure Python takes a fifth of the room of its two compiled ones.
    pure = [
        "--no-deps",
        "--platform=any",
        f"sqlalchemy=={version('sqlalchemy')}",
        f"--dest={folder / 'pure'}",
    ]
    jobs.append(["download", *pure])
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(_pip, jobs))
    return [wheel for wheel in folder.glob("*/*.whl") if not wheel.match("sqlalchemy-*-cp3*")]


def _pip(arguments: list[str]) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "pip", "--quiet", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"pip {arguments[0]} failed:\n{done.stdout}{done.stderr}")


def _commit() -> str:
    """Empty outside a git checkout."""
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which("git") else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--processor", choices=["x86_64", "aarch64"], default=platform.machine(), help="the GPU machine's"
    )
    build(ROOT / "dist" / "gpu-kit", parser.parse_args().processor)
