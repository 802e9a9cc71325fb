"""How many threads a worker takes, and which kernels."""

import contextlib
import gc
import sys
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.devices.cpu import limit_threads
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import TOLERANCE, distance
from hotseat_kernels.cpu import compiler
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.tiny import GREEDY, prompts, tiny_setup


@pytest.mark.parametrize(
    ("cgroup", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 16),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/pod/engine", {"pod/cpu.max": "300000 100000\n", "pod/engine/cpu.max": "max 100000\n"}, 3),
        # In a container under cgroup v1 the path is the host's, and the mount is the group itself.
        (
            "3:cpu,cpuacct:/kubepods/a",
            {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            4,
        ),
        ("2:cpuset:/\n1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_threads_stay_within_the_cgroups_quota(cgroup, files, threads, tmp_path, monkeypatch):
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("torch.get_num_threads", lambda: 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    with mock.patch("torch.set_num_threads") as set_threads:
        limit_threads(tmp_path)
        monkeypatch.setenv("OMP_NUM_THREADS", "7")
        limit_threads(tmp_path)
    set_threads.assert_called_once_with(threads)


def test_bfloat16_is_served_with_compiled_kernels_or_else_with_the_references(tmp_path, monkeypatch):
    setup = tiny_setup(tmp_path, dtype="bfloat16")
    compiled = Runner(setup)
    assert compiled.model.kernels is not REFERENCE
    assert compiled.problem is None

    by_hand = Runner(replace(setup, reference_kernels=True))
    assert (by_hand.model.kernels, by_hand.problem) == (REFERENCE, None)

    monkeypatch.setitem(sys.modules, "hotseat_kernels.cpu.kernels", None)
    plain = Runner(setup)
    assert plain.model.kernels is REFERENCE
    assert plain.problem.reason == "KernelsFailed"

    chunks = [ScheduledChunk(*prompts(11), 0, [1], GREEDY)]
    assert distance([compiled.model.logits(chunks)], [plain.model.logits(chunks)]) < TOLERANCE[torch.bfloat16]


def test_a_later_worker_loads_the_kernels_that_an_earlier_one_compiled_unless_they_are_damaged(tmp_path):
    setup = tiny_setup(tmp_path, dtype="bfloat16", kernel_cache=str(tmp_path / "kernels"))
    # A server that an earlier test ran in this process may have frozen the kernels, which hides them.
    gc.unfreeze()

    def logits_and_compilations():
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(compiler, "cache"))
            # A new process has compiled nothing.
            for kernel in [each for each in gc.get_objects() if type(each) is Kernel]:
                stack.enter_context(mock.patch.object(kernel, "_compiled", {}))
            compile = stack.enter_context(mock.patch.object(compiler, "_compile", wraps=compiler._compile))
            logits = Runner(setup).model.logits([ScheduledChunk([5], 0, [1], GREEDY)])
        return logits.tolist(), compile.call_count

    logits, compilations = logits_and_compilations()
    files = list((tmp_path / "kernels").glob("*/*"))
    assert len(files) == compilations > 1
    assert logits_and_compilations() == (logits, 0)
    files[0].write_bytes(files[0].read_bytes()[:-9])
    assert logits_and_compilations() == (logits, 1)
