"""KV in fp8, against transformers with its keys and values rounded in the same way."""

import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotseat_engine.errors import Unservable
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.shapes import Shape
from hotseat_engine.worker.execution.warmup import graph_error
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.cpu.kernels import COMPILED
from hotseat_kernels.reference.kernels import REFERENCE
from tests.engine.models.test_decoder import PROMPT, logits_at_cuts, reference_at_cuts
from tests.engine.references import save_assistant, save_speculating, save_tiny
from tests.engine.tiny import GREEDY, generate, next_after_a_sleep, on_ranks, prompts, setup_of, with_host_kv
from tests.engine.worker.inprocess import worker_of

# One number that rounds the other way moves the logits by less than this.
CLOSE = 5e-3


def add_scales(folder, scales, name="model.layers.{}.self_attn.{}_scale"):
    """`scales` is [layers, 2, ...]."""
    added = {
        name.format(i, half): x.clone()
        for i, both in enumerate(scales)
        for half, x in zip("kv", both, strict=True)
    }
    save_file(load_file(folder / "model.safetensors") | added, folder / "model.safetensors")


def rounded_logits(reference, scales=None):
    source = sys.modules[type(reference).__module__]
    exact = source.eager_attention_forward

    def attend(layer, query, key, value, *args, **kwargs):
        # Where layers share KV, each reads that of the layer two before it.
        own = torch.ones(2) if scales is None else scales[layer.layer_idx % len(scales)]
        key, value = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((key, value), own.view(2, -1, 1, 1), strict=True)
        )
        return exact(layer, query, key, value, *args, **kwargs)

    with mock.patch.object(source, "eager_attention_forward", attend):
        return reference_at_cuts(reference)


def our_logits(folder, ranks=1, kernels=REFERENCE, kv_dtype="fp8"):
    def work(model):
        model.kernels = kernels
        return logits_at_cuts(model)

    return on_ranks(setup_of(folder, ranks=ranks, kv_dtype=kv_dtype), work)[0]


@pytest.mark.parametrize("name", ["biases, no groups", "qwen3-next"])
def test_logits_equal_transformers_with_rounded_kv(name, tmp_path):
    expected = rounded_logits(save_tiny(name, tmp_path))
    assert distance([our_logits(tmp_path)], [expected]) < CLOSE
    assert distance([our_logits(tmp_path, kv_dtype="auto")], [expected]) > 2 * CLOSE


@pytest.mark.parametrize(
    ("name", "shape", "stored_as", "ranks", "kernels"),
    [
        ("mistral", (), "model.layers.{0}.self_attn.{1}_proj.{1}_scale", 1, COMPILED),
        ("mistral", (2, 1, 1), "model.layers.{}.self_attn.{}_scale", 4, REFERENCE),
        ("gemma 4 with shared kv", (1,), "model.layers.{}.self_attn.{}_scale", 2, REFERENCE),
    ],
    ids=["as ModelOpt stores them", "one for each head", "shared"],
)
def test_a_checkpoints_scales_are_applied(name, shape, stored_as, ranks, kernels, tmp_path):
    reference = save_tiny(name, tmp_path)
    plain = our_logits(tmp_path, kv_dtype="auto")
    # They are so small that some numbers saturate.
    scales = (1 + torch.rand(2, 2, *shape)) / 400
    add_scales(tmp_path, scales, stored_as)
    expected = rounded_logits(reference, scales)
    assert distance([our_logits(tmp_path, ranks, kernels)], [expected]) < CLOSE
    assert distance([rounded_logits(reference)], [expected]) > 2 * CLOSE
    assert torch.equal(our_logits(tmp_path, kv_dtype="auto"), plain)


@pytest.mark.parametrize("lacking", "kv")
def test_a_lone_scale_serves_both_keys_and_values(lacking, tmp_path):
    reference = save_tiny("mistral", tmp_path)
    scales = (1 + torch.rand(2, 1)).repeat(1, 2) / 400
    add_scales(tmp_path, scales)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if not name.endswith(f"{lacking}_scale")}, path)
    assert distance([our_logits(tmp_path)], [rounded_logits(reference, scales)]) < CLOSE


def test_a_scale_that_was_never_calibrated_is_1(tmp_path):
    save_tiny("qwen3", tmp_path)
    unscaled = our_logits(tmp_path)
    add_scales(tmp_path, torch.tensor([[0.0, -1.0], [torch.nan, torch.inf]]))
    assert torch.equal(our_logits(tmp_path), unscaled)


def test_scales_of_another_shape_and_another_dtype_are_refused(tmp_path):
    save_tiny("qwen3", tmp_path)
    add_scales(tmp_path, torch.ones(2, 2, 5))
    with pytest.raises(Unservable, match="k_scale has 5 scales"):
        setup_of(tmp_path, kv_dtype="fp8")
    with pytest.raises(Unservable, match="kv-cache-dtype is float16, and the model is served in float32"):
        setup_of(tmp_path, kv_dtype="float16")


def test_a_block_halves_and_goes_to_the_host_and_back(tmp_path):
    save_tiny("qwen3", tmp_path)
    setup = setup_of(tmp_path, "bfloat16", kv_dtype="fp8")
    assert 2 * setup.footprint.block_bytes == setup_of(tmp_path, "bfloat16").footprint.block_bytes
    runner, starts = Runner(with_host_kv(setup, 2)), prompts(30)
    assert [next_after_a_sleep(runner, starts[0])] == generate(runner, starts, 1, chunk=16)
    runner.resize(runner.footprint.maximum)
    assert graph_error(runner.model, Shape(8, 8), 256) == 0


@pytest.mark.parametrize("name", ["qwen3-next", "gemma 4"])
def test_drafts_change_no_answer(name, tmp_path):
    speculation = json.dumps(save_speculating(name, tmp_path) | {"num_speculative_tokens": 2})
    add_scales(tmp_path, torch.full((2, 2), 0.02))
    answers = []
    for flags in ([], [f"--speculative-config={speculation}"]):
        with worker_of(tmp_path, "--kv-cache-dtype=fp8_e4m3", *flags) as worker:
            (answer,) = worker.answers([worker.order(PROMPT[:40], 24)])
            answers.append([token.token for token in answer])
    assert answers[0] == answers[1]
    assert sum(verdict.accepted for verdict in worker.verdicts) > 3


def test_an_assistant_reads_its_targets_kv_with_its_targets_scales(tmp_path):
    save_tiny("gemma 4", tmp_path)
    save_assistant(assistant := tmp_path / "assistant")

    def draft(model):
        model.logits([ScheduledChunk(PROMPT[:40], 0, [1, 2, 3], GREEDY)])
        return model.draft([ScheduledChunk([9], 39, [1, 2, 3], GREEDY)], model.states(0)[39:])[0]

    def logits():
        setup = setup_of(tmp_path, kv_dtype="fp8", draft_tokens=1, drafter=str(assistant))
        return on_ranks(setup, draft, [str(assistant / "model.safetensors")])

    unscaled = logits()
    # A power of two changes only how the smallest numbers are rounded.
    add_scales(tmp_path, torch.full((2, 2), 0.25))
    assert distance(logits(), unscaled) < 0.1
