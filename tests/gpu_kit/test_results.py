import json

import pytest

from gpu_kit import CannotRun
from gpu_kit.results import Results

H100 = {"card": {"name": "H100", "uuid": "GPU-1"}, "versions": {"torch": "2.11.0"}}


def add(folder, machine, **statuses):
    results = Results(folder)
    results.describe(machine)
    for part, status in statuses.items():
        results.log(f"{part}\n")
        results.record(part, {"status": status})
    return json.loads(results.figures_file.read_text())


def test_separate_runs_add_to_one_folder_and_a_part_that_runs_again_replaces_its_entry(tmp_path):
    assert not add(tmp_path, H100, doctor="passed", swap="failed")["passed"]
    like_it = H100 | {"card": {"name": "H100", "uuid": "GPU-2"}}
    parts = {"doctor": {"status": "passed"}, "swap": {"status": "passed"}}
    assert add(tmp_path, like_it, swap="passed") == like_it | {"format": 1, "passed": True, "parts": parts}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["figures.json", "log.txt"]
    assert (tmp_path / "log.txt").read_text() == "doctor\nswap\nswap\n"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"card": None}, "device H100, and this run has cpu"),
        ({"versions": {"torch": "2.13.0"}}, "torch 2.11.0, and this run has 2.13.0"),
    ],
)
def test_figures_of_two_kinds_of_machine_are_not_mixed(tmp_path, change, words):
    before = add(tmp_path, H100, doctor="passed")
    with pytest.raises(CannotRun, match=words):
        add(tmp_path, H100 | change, swap="passed")
    assert json.loads((tmp_path / "figures.json").read_text()) == before


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2, "parts": {}}', '{"format": 1}'])
def test_a_file_in_another_format_is_left_alone(tmp_path, text):
    (tmp_path / "figures.json").write_text(text)
    with pytest.raises(CannotRun, match="is not in format 1"):
        Results(tmp_path)
    assert (tmp_path / "figures.json").read_text() == text
