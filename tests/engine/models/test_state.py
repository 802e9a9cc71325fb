"""A recurrent state: drafts are taken back, padding leaves it alone, and it moves like any blocks."""

import dataclasses
import random
from itertools import cycle

import pytest
import torch

from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import Generate
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.scheduler.scheduler import Scheduler
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from tests.engine.references import save_tiny
from tests.engine.tiny import GREEDY, generate, on_ranks, prompts, setup_of, with_host_kv
from tests.engine.worker.inprocess import worker_of
from tests.standins.graphs import Uncaptured

DRAFTS = 3


@pytest.fixture(
    scope="module", params=["qwen3-next", pytest.param("granite 4 hybrid", marks=pytest.mark.long)]
)
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny(request.param, folder)


def places(model, sequence):
    """Returns a sequence's four blocks of KV, and the blocks of its state."""
    count = 4 + model.decoder.plan.state_blocks
    blocks = list(range(1 + sequence * count, 1 + (sequence + 1) * count))
    return blocks[:4], blocks[4:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_any_number_of_drafts_is_taken_back_and_the_rest_count(ranks, hybrid):
    folder, reference = hybrid
    truths = prompts(60, 60, 60)
    with torch.inference_mode():
        expected = reference(torch.tensor(truths), use_cache=False).logits

    def speculate(model):
        draw, starts, results, wanted = random.Random(0), [0, 0, 0], [], []
        outcomes = cycle((drafts, accepted) for drafts in range(DRAFTS + 1) for accepted in range(drafts + 1))
        while running := [i for i in range(3) if starts[i] < 50]:
            chunks, right = [], []
            for i in running:
                sure, (drafts, accepted) = draw.choice([1, 1, 1, 2, 5]), next(outcomes)
                blocks, state = places(model, i)
                stop = starts[i] + sure + accepted
                tokens = truths[i][starts[i] : stop] + [255] * (drafts - accepted)
                chunks.append(ScheduledChunk(tokens, starts[i], blocks, GREEDY, drafts=drafts, state=state))
                right += [True] * (1 + accepted) + [False] * (drafts - accepted)
                wanted.append(expected[i, stop - 1 - accepted : stop])
                starts[i] = stop
            results.append(model.logits(chunks)[right])
        return distance([torch.cat(results)], [torch.cat(wanted)])

    assert max(on_ranks(setup_of(folder, ranks=ranks, draft_tokens=DRAFTS), speculate)) < 1e-4


@pytest.mark.parametrize(("drafts", "prompt"), [(0, 0), (2, 0), (1, 9)])
def test_padding_changes_no_state_on_either_side_of_every_size(drafts, prompt, hybrid):
    def compare(model):
        graphs, own = Uncaptured(model, 20), [places(model, i) for i in range(20)]

        def chunks(count, first, drafts):
            return [
                ScheduledChunk(
                    [count, i, 9][: 1 + drafts],
                    first + i % 3 * bool(first),
                    kv,
                    GREEDY,
                    drafts=drafts,
                    state=state,
                )
                for i, (kv, state) in enumerate(own[:count])
            ]

        model.logits(chunks(20, 0, 2))
        cache = model.decoder.cache[1:].view(torch.int32)
        before = cache.clone()
        for count in (1, 3, 4, 5, 11, 16, 17, 20):
            padded, later = chunks(count, 1, drafts), chunks(count, 2 + drafts, 0)
            if prompt:
                padded[0] = dataclasses.replace(padded[0], tokens=[5] * prompt, drafts=0)
                later[0].start = 1 + prompt
            cache.copy_(before)
            model.graphs = None
            expected = [model.logits(padded), model.logits(later)]
            cache.copy_(before)
            model.graphs = graphs
            results = [model.logits(padded), model.logits(later, eager=True)]
            assert distance(results, expected) < 1e-4
            others = count * (4 + model.decoder.plan.state_blocks)
            assert torch.equal(cache[others:], before[others:])
        assert {shape.prefills > 0 for shape in graphs.replayed} == {prompt > 0}

    on_ranks(setup_of(hybrid[0], limits={"max_num_seqs": 20, "max_model_len": 64}, draft_tokens=2), compare)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "a state has .* blocks, not 0"),
        ({"state": None}, "block 1000000 is out of range"),
        ({"drafts": 1}, "1 drafts are more than"),
    ],
)
def test_no_stray_state_reaches_a_kernel(fields, message, hybrid):
    runner = Runner(setup_of(hybrid[0]))
    stray = {"state": [10**6] * runner.footprint.state_blocks} if "state" in fields else fields
    with pytest.raises(ValueError, match=message):
        runner.run([ScheduledChunk([3, 4], 0, [1], GREEDY, **stray)])


@pytest.mark.parametrize("host_blocks", [0, 400], ids=["dropped", "offloaded"])
def test_requests_go_on_alike_through_sleeps_shrinks_and_preemption(host_blocks, hybrid):
    setup = with_host_kv(setup_of(hybrid[0]), host_blocks)
    runner, footprint, (start,) = Runner(setup), setup.footprint, prompts(40)
    # They share a prefix, which is taken from the cache only as far as its state is there too.
    starts = [start, start[:35], start[:3]]
    expected = generate(runner, starts, 20)
    scheduler = Scheduler(
        block_size=16, max_num_seqs=3, host_slots=host_blocks, state_blocks=footprint.state_blocks
    )
    for request, tokens in enumerate(starts):
        scheduler.add(Generate(request, tokens, len(tokens) + 20, frozenset(), GREEDY))
    made, one = [[], [], []], 4 + footprint.state_blocks
    for turn in range(60):
        blocks = [3 * one + 1, 2 * one - 1, 0, one + 1][turn % 4]
        scheduler.resize(min(blocks, scheduler.pool.size))
        runner.copy_blocks(scheduler.pool.take_copies())
        runner.resize(footprint.maximum if blocks else footprint.overhead)
        scheduler.resize(blocks)
        for _ in range(5):
            batch = scheduler.schedule(24)
            runner.copy_blocks(scheduler.pool.take_copies())
            for token in scheduler.record(batch, runner.run([chunk for _, chunk in batch])):
                made[token.request_id].append(token.token)
    assert made == expected
    once = sum(len(tokens) + 19 for tokens in starts) - 16
    assert (scheduler.take_stats().computed == once) == bool(host_blocks)
    assert scheduler.pool.used == 0
    assert runner.model.copied["restore" if host_blocks else "shift"]


def test_a_limit_on_blocks_counts_the_state_so_that_the_longest_request_runs(hybrid):
    state = setup_of(hybrid[0]).footprint.state_blocks
    with worker_of(hybrid[0], f"--num-gpu-blocks-override={state + 2}") as worker:
        assert worker.footprint.max_model_len == 32
        assert len(worker.answers([worker.order([5] * 30, 2)])[0]) == 2
    refused = pytest.raises(Unservable, match=f"recurrent state takes {state}")
    with refused, worker_of(hybrid[0], f"--num-gpu-blocks-override={state}"):
        pass
