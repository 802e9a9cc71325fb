"""GitHub's workflows, and the script behind a release. e2e/test_chart.py has the chart that it packs."""

import subprocess
import tomllib

import pytest

from tests.conda import installed
from tests.processes import ROOT

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_actionlint_finds_nothing():
    files = sorted((ROOT / ".github" / "workflows").iterdir())
    result = subprocess.run([installed("actionlint") / "actionlint", *files], cwd=ROOT, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("tag", "registry", "words"),
    [
        (f"v{VERSION}", "registry.example.com/You", ""),
        (f"v{VERSION}-rc.1", "localhost:5000/", ""),
        ("v99.0.0", "registry.example.com", "pyproject.toml lacks the line"),
        (f"v{VERSION}+build", "registry.example.com", "is not like v1.2.3"),
        (f"v{VERSION}", "https://registry.example.com", "is not a registry"),
    ],
)
def test_a_release_needs_a_tag_that_agrees_with_every_version(tag, registry, words):
    result = subprocess.run(
        [ROOT / ".ci" / "release", "check", tag, registry], capture_output=True, text=True
    )
    assert result.returncode == bool(words) and words in result.stderr
