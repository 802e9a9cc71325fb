"""The padded step that CUDA graphs capture, run without a graph."""

import contextlib
import dataclasses
import math
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.models.sharding import sharded
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import DecodeGraphs, PaddedStep, graph_sizes, warm_stream
from hotseat_engine.worker.execution.warmup import graph_error
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.published import CONFIGS, published
from tests.engine.tiny import GREEDY, tiny_setup
from tests.engine.worker.shapes import SPECS, meta_model
from tests.standins.launches import BreaksCapture, CaptureRules, diverted


def test_graph_sizes_end_at_the_largest_batch():
    assert graph_sizes(1) == [1]
    assert graph_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert graph_sizes(4096)[-3:] == [448, 480, 512]


def test_padding_changes_no_result_and_no_block_on_either_side_of_every_size(tmp_path):
    runner = Runner(tiny_setup(tmp_path, limits={"max_num_seqs": 256}))
    runner.resize(runner.footprint.maximum)
    model, sizes = runner.model, graph_sizes(256)
    decoder, step = model.decoder, PaddedStep(model.decoder, REFERENCE, 256, 64)
    cache = decoder.cache[1 : model.blocks].normal_()
    decoder.cache[0] = math.nan
    for count in sorted({size + side for size in sizes for side in (-1, 0, 1)} - {0, 257}, reverse=True):
        chunks = [
            ScheduledChunk(
                [(count + i) % 211], 63 if count == 256 else i % 64, [1 + 4 * i + n for n in range(4)], GREEDY
            )
            for i in range(count)
        ]
        before = cache.clone()
        expected, written = model.logits(chunks), cache.clone()
        cache.copy_(before)
        step.compute(step.load(chunks, min(size for size in sizes if size >= count), model.blocks))
        assert distance([decoder.logits(step.output[:count]), cache], [expected, written]) < 1e-4


@pytest.mark.parametrize("size", [1, 4, 24])
def test_the_check_of_a_graph_does_not_depend_on_who_wins_a_race_for_a_cache_row(size, tmp_path):
    def racing(qkv, rotation, norms, keys, values, rows, kv_scales):
        queries = REFERENCE.rope_write(qkv, rotation, norms, keys, values, rows)
        contested = rows[(rows.unsqueeze(1) == rows).sum(1) > 1]
        values[contested] = torch.randn_like(values[contested])
        return queries

    model = Runner(tiny_setup(tmp_path)).model
    model.kernels = dataclasses.replace(REFERENCE, rope_write=racing)
    assert graph_error(model, size, 64) < 1e-4


def test_a_rank_whose_capture_fails_has_run_every_step_that_the_others_will():
    step = mock.Mock(width=1, sizes=[1, 2, 4])
    cuda = dict.fromkeys(["graph_pool_handle", "Stream", "synchronize", "CUDAGraph"], mock.DEFAULT)
    failing = mock.Mock(side_effect=BreaksCapture)
    with (
        mock.patch.multiple(torch.cuda, **cuda, stream=contextlib.nullcontext, graph=failing),
        pytest.raises(BreaksCapture),
    ):
        DecodeGraphs([step], warm_stream([step], lambda: None), lambda: None)
    assert step.compute.call_count == len(step.sizes)


def captured(step, chunks, size):
    """Everything that a graph would fix for good: the launches, with their numbers and their addresses."""
    launches, rules = [], CaptureRules("meta")

    def launch(kernel, grid, arguments, options):
        rules.check(kernel.__name__, arguments)
        assert all(x.is_contiguous() for x in arguments if isinstance(x, torch.Tensor))
        fixed = [(x.data_ptr(), x.shape) if isinstance(x, torch.Tensor) else x for x in arguments]
        launches.append((kernel.__name__, grid, fixed, options))

    inputs = step.load(chunks, size, blocks=1000)
    with rules, diverted(launch), mock.patch("hotseat_kernels.triton.tiles._is_hopper", lambda: True):
        step.compute(inputs)
    return launches, [field.data_ptr() for field in (inputs.tokens, inputs.positions, inputs.logit_rows)]


@pytest.mark.parametrize("name", [*SPECS, *CONFIGS])
def test_the_step_can_be_captured_and_fixes_nothing_that_varies(name):
    spec = SPECS[name] if name in SPECS else sharded(published(name)[1], 8, experts=True).for_rank(5)
    # By then each has had every kind of layer.
    spec = replace(spec, layers=spec.layers[: 20 if spec.layer_embedding_size else 6])
    decoder, drafts = meta_model(spec).decoder, spec.draft_tokens
    step, state = PaddedStep(decoder, TRITON, 8, 4096, 1 + drafts), [7] * decoder.plan.state_blocks
    chunks = [
        ScheduledChunk(
            [7 + i] * (1 + drafts), 1000 * i + 5, list(range(1, 257)), GREEDY, drafts=drafts, state=state
        )
        for i in range(5)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert len(launches) >= 6 * len(spec.layers)
    assert captured(step, chunks, 8) == with_padding_alone


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum().item(),
        lambda x: x + torch.tensor(2.0),
        lambda x: x[torch.arange(2)],
        lambda x: x.index_put_((x > 0,), x.sum()),
        lambda x: x.nonzero(),
    ],
)
def test_the_rules_refuse_what_breaks_a_capture(mistake):
    x = torch.empty(4, device="meta")
    with CaptureRules("meta"), pytest.raises(BreaksCapture):
        mistake(x)
