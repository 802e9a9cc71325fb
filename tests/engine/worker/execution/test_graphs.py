"""The padded step that CUDA graphs capture, run without a graph."""

import contextlib
import dataclasses
import itertools
import math
import random
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.models.footprint import CUDA_CONTEXT, estimate
from hotseat_engine.models.sharding import sharded
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import Graphs, PaddedStep, warm_stream
from hotseat_engine.worker.execution.inputs import pack
from hotseat_engine.worker.execution.shapes import Shape, graph_shapes
from hotseat_engine.worker.execution.warmup import graph_error
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.published import CONFIGS, published
from tests.engine.tiny import GREEDY, tiny_setup
from tests.engine.worker.shapes import SPECS, meta_model
from tests.standins.graphs import Uncaptured
from tests.standins.launches import BreaksCapture, CaptureRules, diverted


def test_there_are_few_graphs_and_they_end_at_the_largest_step():
    assert graph_shapes(1, 1, 1) == [Shape(1, 1)]
    assert graph_shapes(3, 20, 1) == [Shape(1, 1), Shape(2, 2), Shape(3, 3), Shape(16, 3, 4), Shape(20, 3, 4)]
    assert [len(graph_shapes(256, 8192, width)) for width in (1, 4)] == [24, 32]
    assert graph_shapes(256, 8192, 1)[-1] == Shape(512, 256, 17)


def test_every_step_of_up_to_512_tokens_and_16_prefills_has_a_graph_that_adds_under_64_tokens():
    draw = random.Random(0)
    for _ in range(500):
        sequences, width = draw.choice([1, 3, 20, 256, 1024]), draw.choice([1, 2, 4, 20])
        prefills = draw.choice([0, draw.randint(1, min(16, sequences))])
        decodes = draw.randint(not prefills, min(sequences - prefills, 512 - prefills * (width + 1)))
        least = decodes + prefills * (width + 1)
        step = Shape(draw.randint(least, 512 if prefills else min(decodes * width, 512)), decodes, prefills)
        shape = next(shape for shape in graph_shapes(sequences, 8192, width) if shape.holds(step, width))
        assert bool(shape.prefills) == bool(prefills)
        assert 0 <= sum(shape.padding(step.tokens, width)) == shape.tokens - step.tokens <= 64


def test_padding_changes_no_result_and_no_block_on_either_side_of_every_size(tmp_path):
    runner = Runner(tiny_setup(tmp_path, shape={"layers": 1}, limits={"max_num_seqs": 256}))
    runner.resize(runner.footprint.maximum)
    model = runner.model
    model.graphs = graphs = Uncaptured(model, 256, 64)
    cache, steps = model.decoder.cache[1 : model.blocks].normal_(), []
    for shape, side in itertools.product(graphs.step.shapes, (-1, 0)):
        tokens = shape.tokens + side
        prompts = [tokens // 20 + 2] * min(shape.prefills - 1, tokens // 8) if shape.prefills else []
        steps.append([1] * max(min(tokens - sum(prompts), 240 if prompts else 256), 0) + prompts)
    for counts in filter(None, steps):
        # Those of the largest batch have the longest tables.
        ends = [64 if len(counts) == 256 else max(i % 64, count) for i, count in enumerate(counts)]
        chunks = [
            ScheduledChunk([(end + i) % 211] * count, end - count, range(1 + 4 * i, 5 + 4 * i), GREEDY)
            for i, (count, end) in enumerate(zip(counts, ends, strict=True))
        ][::-1]
        before = cache.clone()
        expected, written = model.logits(chunks, eager=True), cache.clone()
        cache.copy_(before)
        model.decoder.cache[0] = math.nan
        assert distance([model.logits(chunks), cache], [expected, written]) < 1e-4
    assert graphs.replayed == set(graphs.step.shapes)


@pytest.mark.parametrize("shape", [Shape(1, 1), Shape(4, 4), Shape(24, 24), Shape(64, 24, 3)])
def test_the_check_of_a_graph_does_not_depend_on_who_wins_a_race_for_a_cache_row(shape, tmp_path):
    def racing(qkv, rotation, norms, keys, values, rows, kv_scales):
        queries = REFERENCE.rope_write(qkv, rotation, norms, keys, values, rows)
        contested = rows[(rows.unsqueeze(1) == rows).sum(1) > 1]
        values[contested] = torch.randn_like(values[contested])
        return queries

    model = Runner(tiny_setup(tmp_path)).model
    model.kernels = dataclasses.replace(REFERENCE, rope_write=racing)
    assert graph_error(model, shape, 64) < 1e-4


def test_a_rank_whose_capture_fails_has_run_every_step_that_the_others_will():
    step = mock.Mock(shapes=graph_shapes(4, 16, 1))
    cuda = dict.fromkeys(["graph_pool_handle", "Stream", "synchronize", "CUDAGraph"], mock.DEFAULT)
    failing = mock.Mock(side_effect=BreaksCapture)
    with (
        mock.patch.multiple(torch.cuda, **cuda, stream=contextlib.nullcontext, graph=failing),
        pytest.raises(BreaksCapture),
    ):
        Graphs(step, warm_stream(step, lambda: None), lambda: None)
    assert step.compute.call_count == len(step.shapes)


def test_the_estimated_overhead_has_room_for_the_largest_graphs_activations_and_the_buffers():
    spec, limits = SPECS["gemma-4-31b"], {"max_model_len": 2**18, "max_num_seqs": 512}
    short, full, long = (
        estimate(spec, "cuda", **limits, max_batch_tokens=tokens).overhead for tokens in (16, 512, 8192)
    )
    step = PaddedStep(meta_model(spec).decoder, TRITON, **limits)
    widest = max(layer.numbers_per_token(spec) for layer in spec.layers)
    held = 2 * 512 * widest + step.output.nbytes + step._data.nbytes
    assert short < full == long and full > CUDA_CONTEXT + held


def captured(step, chunks, sequences, prefills=0):
    """Everything that a graph would fix for good: the launches, with their numbers and their addresses."""
    launches, rules = [], CaptureRules("meta")
    tokens = 128 if prefills else sequences * (1 + step._decoder.spec.draft_tokens)

    def launch(kernel, grid, arguments, options):
        rules.check(kernel.__name__, arguments)
        assert all(x.is_contiguous() for x in arguments if isinstance(x, torch.Tensor))
        fixed = [(x.data_ptr(), x.shape) if isinstance(x, torch.Tensor) else x for x in arguments]
        launches.append((kernel.__name__, grid, fixed, options))

    inputs = step.load(pack(chunks, step._decoder, 1000, shape=Shape(tokens, sequences, prefills)))
    with rules, diverted(launch), mock.patch("hotseat_kernels.triton.tiles._is_hopper", lambda: True):
        step.compute(inputs)
    return launches, [field.data_ptr() for field in (inputs.tokens, inputs.lengths, inputs.tables)]


@pytest.mark.parametrize("name", [*SPECS, *CONFIGS])
def test_the_step_can_be_captured_and_fixes_nothing_that_varies(name):
    spec = SPECS[name] if name in SPECS else sharded(published(name)[1], 8, experts=True).for_rank(5)
    # These first layers include every kind that the model has.
    spec = replace(spec, layers=spec.layers[: 20 if spec.layer_embedding_size else 6])
    decoder, drafts = meta_model(spec).decoder, spec.draft_tokens
    step, state = PaddedStep(decoder, TRITON, 8, 4096), [7] * decoder.plan.state_blocks
    chunks = [
        ScheduledChunk(
            [7 + i] * (1 + drafts), 1000 * i + 5, list(range(1, 257)), GREEDY, drafts=drafts, state=state
        )
        for i in range(5)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert len(launches) >= 6 * len(spec.layers)
    assert captured(step, chunks, 8) == with_padding_alone
    prompt = dataclasses.replace(chunks[1], tokens=[3] * 70, drafts=0)
    assert captured(step, [prompt, *chunks], 8, prefills=3) == captured(step, [], 8, prefills=3)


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
