"""The benchmark of the GPU's step, and the counter under it."""

import json
from unittest import mock

import pytest
import torch

from benchmarks.gpu_step import timing
from benchmarks.gpu_step.__main__ import main
from benchmarks.gpu_step.floors import step_floor
from benchmarks.gpu_step.instructions import instructions_in
from benchmarks.gpu_step.steps import Batch, layer_launches, spec_of
from hotseat_engine.selftest.random_model import llama_shaped
from hotseat_kernels.reference.kernels import REFERENCE
from tests.standins.counting import counted


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x.reshape(-1)[3:].unsqueeze(0).contiguous().to(x.dtype).new_empty(5), 0),
        (lambda x: torch.ones(4).add(1).to(x.device), 0),
        (lambda x: x[:0] + 1, 0),
        (lambda x: x.T.reshape(-1), 1),
        (lambda x: x.softmax(1, dtype=torch.float32), 2),
        (lambda x: x.sort(), 7),
    ],
)
@torch.inference_mode()
def test_the_counter_counts_what_a_gpu_would_launch(work, expected):
    x = torch.empty(4, 5000, dtype=torch.bfloat16, device="meta")
    with counted() as launches:
        work(x)
    assert len(launches) == expected


def test_the_bytes_of_a_launch_leave_out_the_arena():
    arena, x = torch.empty(1000, 8, device="meta"), torch.empty(2, 8, device="meta")
    with counted(arena) as launches:
        x @ arena[:3].T
    assert [launch.moved for launch in launches] == [4 * (2 * 8 + 2 * 3)]


def test_a_dense_layer_takes_ten_launches():
    (launches,) = layer_launches(spec_of("Llama-3-8B"), [1] * 8).values()
    assert len(launches) == 10


def test_a_decodes_floor_is_the_weights_that_are_active():
    """The name promises 3 billion parameters."""
    floor = step_floor(spec_of("Qwen3-30B-A3B"), Batch([1], [1]))
    assert floor == pytest.approx((2 * 3e9, 2 * 3e9), rel=0.02)


def test_a_loop_ends_at_a_backward_branch_before_the_exit():
    texts = ["MOV R1, R2", "FADD R1, R1, R1", "@P1 BRA 0x40", "@P0 BRA 0x10", "EXIT", "BRA 0x0", "NOP"]
    listing = "".join(f"        /*{16 * at:04x}*/    {text} ;\n" for at, text in enumerate(texts))
    assert instructions_in(listing) == (6, 3)
    assert instructions_in(listing.replace("EXIT", "@P2 EXIT")) == (6, 6)


def test_each_kind_of_layer_is_timed_on_random_weights():
    spec = llama_shaped("float32", vocab=64, hidden=16, inner=16, layers=3, heads=1, kv_heads=1, head_dim=16)
    with (
        mock.patch("benchmarks.gpu_step.steps.TRITON", REFERENCE),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(timing, "do_bench_cudagraph", lambda run, rep: run() or 2.0),
    ):
        assert timing.layer_seconds(spec, Batch([1, 3, 9], [20, 40, 9], 2), "cpu") == {spec.layers[0]: 2e-3}


@pytest.mark.long
def test_the_table_has_rows_for_the_sampler_each_kind_of_layer_and_the_whole_step(tmp_path):
    main(["--model=Qwen3-Next-80B-A3B", f"--json={tmp_path / 'rows.json'}"])
    rows = {row["name"]: row["launches"] for row in json.loads((tmp_path / "rows.json").read_text())}
    parts = ["a layer with DeltaNet", "a layer with Attention", "the whole step"]
    delta, attention, whole = (rows[f"Qwen3-Next-80B-A3B, 64 decodes: {part}"] for part in parts)
    assert 0 < whole - 36 * delta - 12 * attention < 100
    assert rows["Sampling 128: top-p"] == 7
