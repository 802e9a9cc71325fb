"""What the kit's `run` refuses before it installs anything. `.ci/gpu-kit` runs a whole kit."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from gpu_kit.build import LARGEST, checked_size
from tests.processes import ROOT

THIS_PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture
def kit(tmp_path):
    folder = tmp_path / "a kit"
    shutil.copytree(ROOT / "gpu_kit", folder / "gpu_kit")
    shutil.copy(ROOT / "gpu_kit" / "run", folder)
    (folder / "wheels").mkdir()
    (folder / "wheels" / "pythons.txt").write_text(f"{THIS_PYTHON}\n")
    return folder


def refusal(kit, *arguments, python=sys.executable):
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run(
        [kit / "run", *arguments], cwd=kit.parent, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["swap", "--quick", "swop"], "there is no part 'swop'; the parts are doctor, selftest, swap"),
        (["--device", "tpu"], "'tpu' is not cuda:N, a GPU's UUID or cpu"),
        (["--out", "a kit/run/out"], "run/out: Not a directory. Name another with --out"),
    ],
)
def test_bad_arguments_are_named(kit, arguments, words):
    assert words in refusal(kit, *arguments)


def test_a_python_that_is_missing_or_has_no_wheels_is_named(kit):
    assert "cannot start /no/python. Set PYTHON" in refusal(kit, python="/no/python")
    (kit / "wheels" / "pythons.txt").write_text("3.8\n3.9\n")
    assert f"is Python {THIS_PYTHON}, and the kit has wheels for 3.8 and 3.9" in refusal(kit)


def test_a_python_without_torch_is_named(kit, tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    assert "has no torch and no triton" in refusal(kit, python=tmp_path / "empty" / "bin" / "python")


def test_a_kit_that_is_too_large_fails_its_build(kit):
    assert 0 < checked_size(kit) < LARGEST
    with (kit / "wheels" / "large.whl").open("wb") as wheel:
        wheel.truncate(LARGEST)
    with pytest.raises(SystemExit, match=r"must stay under 60\. Its largest file is large\.whl"):
        checked_size(kit)
