"""The selftest passes where all is well, and fails where it is not."""

from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from unittest import mock

import msgspec
import pytest
import torch

from hotseat_engine.memory.host import HostBacking
from hotseat_engine.selftest import gauges, kernel_rows, neighbour, report, selftest
from hotseat_engine.selftest.loads import Heads, Load, Sizes
from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.tiny import TINY
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import cuda_runtime
from tests.standins.libcuda import Driver

LEAST = report.Scale(
    Sizes(
        3,
        1,
        16,
        16,
        {"tiny": Heads(1, 1, 16, window=2)},
        Heads(1, 1, 8),
        Heads(1, 1, 8),
        2,
        1,
        16,
        16,
        ("AWQ",),
        {"tiny": (Heads(1, 1, 16, window=2), 2)},
    ),
    msgspec.structs.replace(llama_shaped("float16", **TINY | {"heads": 1}), max_positions=48),
    length=8,
    sequences=2,
)


def test_the_cpu_passes(capsys):
    assert selftest("cpu")
    table = capsys.readouterr().out
    for part in (
        "decode attention, Granite",
        "int4 product, prefill",
        "selective_scan, prefill",
        "ok    sleep",
        "top-p decode of 16",
        "prefill of 56 and decode of 8",
        "times the plain copy",
        "All checks passed",
    ):
        assert part in table


def test_a_sleep_that_frees_nothing_fails_and_so_does_a_second_process_that_ends(capsys):
    large = llama_shaped("float32", **TINY | {"vocab": 200_000})
    scale = replace(LEAST, model=msgspec.structs.replace(large, max_positions=8))
    with (
        mock.patch.object(report, "ON_CPU", scale),
        mock.patch.object(HostBacking, "unmap"),
        mock.patch.object(neighbour, "fill_grants", slice),
    ):
        assert not selftest("cpu")
    table = capsys.readouterr().out
    assert all(part in table for part in ("FAIL  sleep", "process ended", "Checks failed: 2"))


def fill_grants_on_the_stand_ins(*arguments):
    with cuda_runtime():
        neighbour.fill_grants(*arguments)


def on_the_stand_ins(scale, *devices):
    """Whether it passes on each, and all that it prints."""
    table = StringIO()
    with (
        cuda_runtime(),
        mock.patch.object(report, "ON_GPU", scale),
        mock.patch.object(gauges, "REPEATS", 1),
        mock.patch.object(report, "default_cpu_memory", lambda: 0),
        mock.patch.object(neighbour, "fill_grants", fill_grants_on_the_stand_ins),
        redirect_stdout(table),
    ):
        return [selftest(device) for device in devices], table.getvalue()


@in_cuda_process
def test_every_row_for_a_gpu_passes_on_the_stand_ins_and_a_missing_gpu_fails():
    passed, table = on_the_stand_ins(LEAST, "cuda:0", "cuda:7")
    assert passed == [True, False], table
    for row in (
        "prefill attention",
        "AWQ product, one token",
        "AWQ experts",
        "packed attention",
        "add_layer_norm",
        "graph against eager",
        "sampled tokens against the plain path",
        "a sleeper's residue",
    ):
        assert f"ok    {row}" in table
    assert all(part in table for part in ("1 of 2 layers", "the least grant that serves", "FAIL  start"))


@in_cuda_process
def test_a_gpu_below_sm_80_passes_in_float16_on_the_reference_kernels():
    Driver().capability = 75
    scale = replace(LEAST, model=msgspec.structs.replace(LEAST.model, dtype="bfloat16"))
    passed, table = on_the_stand_ins(scale, "cuda:0")
    assert passed == [True], table
    assert all(part in table for part in (", float16, ", "the reference kernels are in use", "swap of two"))
    assert "graph against eager" not in table


@pytest.mark.parametrize(("free", "layers"), [(78, 32), (38, 32), (14, 7)])
def test_the_model_has_its_whole_context_and_as_many_layers_as_the_card_allows(free, layers):
    setup = report._fitted(report.ON_GPU, report.ON_GPU.model, "cuda:0", free * 2**30, 2**40)
    assert (len(setup.spec.layers), setup.footprint.max_model_len) == (layers, 2**17)
    assert setup.largest_grant + setup.footprint.overhead <= free * 2**30


def test_a_kernel_that_does_not_compile_fails_its_row_and_says_why():
    def run(kernels):
        if kernels is not REFERENCE:
            raise RuntimeError("a listing\nno C compiler")

    row = kernel_rows.fused_row(Load("gate", run, 1), torch.float16, "")
    assert (row.passed, row.result) == (False, "no C compiler")
