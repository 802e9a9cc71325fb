"""The runner, with small programs as its parts. It adopts orphans, so it gets a process of its own."""

import json
import multiprocessing
import os
import signal
import sys

import psutil
import pytest

from gpu_kit.install import Installation
from gpu_kit.parts import Part
from gpu_kit.results import Results
from gpu_kit.runner import run_parts
from tests.processes import wait_for

# It leaves an orphan in a session of its own, as a killed `hotseat up` might, and writes that one's id.
ORPHANING = "setsid sleep 300 & echo $! > {result}.draft; mv {result}.draft {result}"


def shell_part(name, script, **fields):
    def command(context):
        code = "import os, sys; os.execlp('sh', 'sh', '-c', sys.argv[1])"
        return ["python", "-c", code, script.format(result=context.result)]

    return Part(name, "a script", command, lambda _, result: result.strip(), **fields)


def be_kit(folder, scripts, on_gpu=True, limit=120, **fields):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (folder / "venv").symlink_to(sys.prefix)
    parts = [shell_part(name, script, **fields) for name, script in scripts.items()]
    installation, results = Installation(folder, dict(os.environ)), Results(folder / "out")
    sys.exit(not run_parts(parts, installation, results, on_gpu=on_gpu, quick=False, limit=limit))


@pytest.fixture
def start(tmp_path):
    kits = []

    def start(scripts, **options):
        context = multiprocessing.get_context("spawn")
        kits.append(context.Process(target=be_kit, args=(tmp_path, scripts), kwargs=options))
        kits[-1].start()
        return kits[-1]

    yield start
    for kit in kits:
        kit.kill()


def outcomes(folder):
    file = folder / "out" / "figures.json"
    parts = json.loads(file.read_text())["parts"] if file.exists() else {}
    return {name: (entry["status"], entry["figures"]) for name, entry in parts.items()}


def exit_status(kit):
    kit.join(120)
    return kit.exitcode


def test_it_goes_on_past_a_failure_and_says_so_at_the_end(start, tmp_path):
    kit = start({"bad": "echo 1 > {result}; echo broken >&2; exit 3", "good": "echo 2 > {result}"})
    assert (exit_status(kit), outcomes(tmp_path)) == (1, {"bad": ("failed", "1"), "good": ("passed", "2")})
    log = (tmp_path / "out" / "log.txt").read_text()
    assert "broken\n=== bad: failed after" in log
    assert log.endswith("failed     bad\npassed     good\n")


def test_a_part_that_needs_a_gpu_does_not_count_as_passed_on_a_cpu(start, tmp_path):
    kit = start({"tests": "true"}, on_gpu=False, needs_gpu=True)
    assert (exit_status(kit), outcomes(tmp_path)) == (0, {"tests": ("skipped", "")})


def test_a_part_is_stopped_at_its_limit_with_all_its_processes_and_keeps_its_figures(start, tmp_path):
    kit = start({"slow": f"{ORPHANING}; exec sleep 300"}, limit=4)
    assert exit_status(kit) == 1
    status, orphan = outcomes(tmp_path)["slow"]
    assert (status, psutil.pid_exists(int(orphan))) == ("timeout", False)


def test_what_a_part_leaves_running_has_ended_before_the_next_begins(start, tmp_path):
    kit = start({"first": ORPHANING, "second": "! kill -0 $(cat first.result)"})
    assert (exit_status(kit), outcomes(tmp_path)["second"][0]) == (0, "passed")


def test_figures_are_on_disk_while_a_part_runs_and_an_interrupt_ends_the_run(start, tmp_path):
    kit = start({"slow": f"{ORPHANING}; exec sleep 300", "later": "true"})
    orphan = wait_for(lambda: outcomes(tmp_path).get("slow", (None, None))[1])
    assert outcomes(tmp_path) == {"slow": ("running", orphan)}
    os.kill(kit.pid, signal.SIGINT)
    assert (exit_status(kit), outcomes(tmp_path)) == (1, {"slow": ("interrupted", orphan)})
    assert not psutil.pid_exists(int(orphan))
