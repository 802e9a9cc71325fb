"""The selftest passes where all is well, and fails where it is not."""

from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

from hotseat_engine.memory.host import HostBacking
from hotseat_engine.selftest import checks, report, selftest
from hotseat_engine.selftest.random_model import llama_shaped
from tests.engine.tiny import TINY
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import cuda_runtime

SMALL = {"max_model_len": 20, "max_num_seqs": 2, "max_batch_tokens": 20}


def test_the_cpu_passes(capsys):
    assert selftest("cpu")
    table = capsys.readouterr().out
    assert all(part in table for part in ("ok    sleep", "times a plain copy", "All checks passed"))


def test_a_sleep_that_frees_nothing_fails(capsys):
    model = llama_shaped("float32", **TINY | {"vocab": 200_000})
    with mock.patch.multiple(report, CPU_MODEL=model, LIMITS=SMALL), mock.patch.object(HostBacking, "unmap"):
        assert not selftest("cpu")
    assert "FAIL  sleep" in capsys.readouterr().out


@in_cuda_process
def test_every_row_for_a_gpu_passes_on_the_stand_ins_and_a_missing_gpu_fails():
    model, table = llama_shaped("float16", **TINY | {"layers": 1, "heads": 1}), StringIO()
    with (
        cuda_runtime(),
        mock.patch.multiple(report, GPU_MODEL=model, LIMITS=SMALL),
        mock.patch.object(checks, "REPEATS", 1),
        redirect_stdout(table),
    ):
        passed = [selftest("cuda:0"), selftest("cuda:7")]
    assert passed == [True, False], table.getvalue()
    for row in ("ok    prefill attention against its twin", "ok    graph against eager", "FAIL  start"):
        assert row in table.getvalue()
