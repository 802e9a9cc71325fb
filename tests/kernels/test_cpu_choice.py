"""The timed choice among a kernel's candidates, and how workers come to share it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hotseat_engine.worker.devices.object_cache import ObjectFolder
from hotseat_kernels.cpu import choice, compiler
from hotseat_kernels.cpu.kernels import COMPILED
from hotseat_kernels.cpu.products import linear

NAMES = {"few": "few", "many": "many", "torch in float32": "torch"}


def usual(rows):
    return "few" if rows <= 16 else "many"


class Machine:
    """A clock, and candidates that take as long on it as `seconds` says."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, []
        for clock in ("perf_counter", "thread_time"):
            monkeypatch.setattr(time, clock, lambda: self.now)

    def choose(self, shape="a shape", **seconds):
        def call(name, rows):
            assert torch.get_num_threads() == 1
            self.calls.append(name)
            self.now += 1e-6 * seconds.get(name, lambda rows: 9 * rows)(rows)

        chosen = choice.choose(shape, NAMES, usual, lambda name, rows: (lambda: call(name, rows), 1))
        return [chosen[rows] for rows in (0, 1, 16, 17, 128, 129, 10**6)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache", ObjectFolder(tmp_path))
    return Machine(monkeypatch)


def test_each_class_of_rows_goes_to_the_fastest_even_if_it_was_far_behind_with_fewer(machine):
    threads = torch.get_num_threads()
    chosen = machine.choose(few=lambda rows: 3 * rows, many=lambda rows: 2 * rows + 20, torch=lambda _: 400)
    assert chosen == ["few"] * 3 + ["many"] * 2 + ["torch"] * 2
    assert torch.get_num_threads() == threads


def test_a_candidate_that_compiles_only_for_several_rows_can_still_win(machine):
    compiling = [1e5]
    chosen = machine.choose(torch=lambda rows: compiling.pop() if rows > 1 and compiling else rows)
    assert chosen == ["torch"] * 7


def test_a_near_tie_goes_to_the_usual_candidate_and_a_hopeless_one_is_seldom_timed(machine):
    assert machine.choose(few=float, many=lambda rows: 1.03 * rows) == ["few"] * 3 + ["many"] * 4
    assert machine.calls.count("torch") < len(choice.ROWS)


def test_a_slow_moment_does_not_rule_the_usual_candidate_out(machine):
    slow = [100, 100, 100]
    chosen = machine.choose(few=lambda rows: slow.pop() if slow else rows, many=lambda rows: 1.5 * rows)
    assert chosen == ["few"] * 7


def test_torch_must_win_by_more_than_one_of_ours(machine):
    assert machine.choose("ours", few=float, many=lambda rows: 0.9 * rows) == ["many"] * 7
    assert "torch" not in machine.choose("near", few=float, many=float, torch=lambda rows: 0.9 * rows)
    assert machine.choose("far", few=float, many=float, torch=lambda rows: 0.8 * rows) == ["torch"] * 7


def test_a_later_worker_keeps_the_choice_unless_the_shape_or_the_software_differs(machine, monkeypatch):
    first = machine.choose(torch=float)
    machine.calls.clear()
    assert machine.choose(few=float) == first and not machine.calls
    assert machine.choose("another", few=float) != first
    monkeypatch.setattr(choice, "_software", lambda: "newer")
    assert machine.choose(few=float) != first


def test_a_damaged_choice_is_made_anew_and_then_kept(machine, tmp_path):
    machine.choose(torch=float)
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(file.read_bytes()[:-3])
    assert machine.choose(few=float) == machine.choose(many=float) == ["few"] * 7


def test_without_a_cache_to_write_to_every_worker_takes_the_usual_candidates(machine, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(compiler, "cache", ObjectFolder(tmp_path / "a file"))
    assert machine.choose(torch=float) == ["few"] * 3 + ["many"] * 4


@pytest.mark.parametrize("damaged", [False, True])
def test_workers_that_race_all_get_the_first_choice(damaged, tmp_path):
    ObjectFolder(tmp_path)["other"] = b""
    (folder,) = tmp_path.iterdir()
    if damaged:
        (folder / "key").write_bytes(b"\0" * 50)
    barrier = threading.Barrier(8)

    def offer(number):
        barrier.wait()
        return ObjectFolder(tmp_path).setdefault("key", bytes([number]))

    with ThreadPoolExecutor(8) as pool:
        (kept,) = set(pool.map(offer, range(8)))
    assert kept is not None and ObjectFolder(tmp_path).get("key") == kept
    assert len(list(folder.iterdir())) == 2 + damaged


def test_matrices_of_one_class_are_timed_once_and_small_ones_never(monkeypatch):
    monkeypatch.setattr(compiler, "cache", {})
    monkeypatch.setattr(linear, "_chosen", {})
    monkeypatch.setattr(linear, "_SAMPLE_WEIGHTS", 1)
    races, race = [], choice._race
    monkeypatch.setattr(choice, "_race", lambda *arguments: races.append(arguments) or race(*arguments))
    for rows, width, expected in ((4000, 64, 0), (64, 4000, 0), (256, 128, 1), (300, 192, 1)):
        product = COMPILED.linear(torch.ones(20, width).bfloat16(), torch.ones(rows, width).bfloat16())
        assert product.eq(width).all() and len(races) == expected
