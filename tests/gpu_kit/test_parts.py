import subprocess
import sys

from gpu_kit.parts import PARTS, gpu_test_files
from hotseat_engine.selftest.table import Row
from tests.processes import ROOT


def test_the_kit_finds_every_file_that_has_a_gpu_test(request):
    """In a run of the whole suite, the session has collected them all."""
    marked = {item.path.resolve() for item in request.session.items if item.get_closest_marker("gpu")}
    assert marked | {ROOT.resolve() / "tests" / "test_served_on_gpu.py"} <= set(gpu_test_files())


def test_the_selftests_rows_are_read_and_its_other_lines_are_not():
    rows = [
        Row("device", "H100"),
        Row("start", "in use", True),
        Row(f"a name of {'x' * 50}", "off by 1", False),
    ]
    noise = 'Traceback:\n  File "cpu.py", line 65\n    import llvmlite\nChecks failed: 1.\n'
    figures = PARTS["selftest"].figures("".join(f"{row}\n{noise}" for row in rows), "")
    assert [Row(**row) for row in figures] == rows


def test_a_printed_table_is_read_among_other_lines():
    output = "loading | it\n| Prompt | A step, ms |\n| --- | --- |\n| 256 | 1.50 |\n"
    assert PARTS["running-ahead"].figures(output, "") == [["Prompt", "A step, ms"], ["256", "1.50"]]


def test_the_doctors_json_is_read_among_warnings():
    assert PARTS["doctor"].figures('a {warning}\n{\n  "checks": [\n    {}\n  ]\n}\nbye\n', "") == {
        "checks": [{}]
    }
    assert PARTS["doctor"].figures('{\n  "checks": [\n', "") is None


def test_pytests_outcomes_are_counted_and_its_failures_named(tmp_path):
    tests = ["a(): pass", "b(): assert 0", "c(): __import__('pytest').skip()", "d(missing): pass"]
    (tmp_path / "test_it.py").write_text("".join(f"def test_{test}\n" for test in tests))
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--junit-xml=result"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    figures = PARTS["engine-tests"].figures("", (tmp_path / "result").read_text())
    assert figures == {
        "passed": 1,
        "failed": 2,
        "skipped": 1,
        "failures": ["test_it::test_b", "test_it::test_d"],
    }
