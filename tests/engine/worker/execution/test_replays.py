"""A replayed decode step on the CPU, beside the eager one."""

from unittest import mock

import pytest
import torch

from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.cpu.choice import ByRows
from hotseat_kernels.cpu.launch import Kernel
from hotseat_kernels.cpu.products import linear
from tests.engine.references import save_tiny
from tests.engine.tiny import GREEDY, prompts, setup_of, tiny_setup
from tests.engine.worker.inprocess import worker_with


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Its widths suit the compiled product. It has the KV of three prompts, in two blocks each."""
    setup = tiny_setup(tmp_path_factory.mktemp("model"), dtype="bfloat16", shape={"head_dim": 16})
    runner = Runner(setup)
    runner.resize(runner.footprint.maximum)
    for i, prompt in enumerate(prompts(20, 20, 20)):
        runner.run([ScheduledChunk(prompt, 0, [1 + i, 4 + i], None)])
    yield runner
    runner.close()


def decodes(count, position):
    return [ScheduledChunk([position + i], position - i, [1 + i, 4 + i], GREEDY) for i in range(count)]


def test_a_replay_gives_the_eager_steps_bits_and_launches_only_the_head_from_python(runner):
    for count in (1, 3):
        runner.model.logits(decodes(count, 5))
    for count, position in [(1, 9), (3, 17), (1, 20), (3, 6)]:
        with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as launch:
            replayed = runner.model.logits(decodes(count, position))
        assert launch.call_count == 1
        assert torch.equal(replayed, runner.model.logits(decodes(count, position), eager=True))


def test_a_step_is_replayed_where_torchs_product_is_the_fastest(runner, monkeypatch):
    monkeypatch.setattr(linear, "_chosen", {})
    monkeypatch.setattr(linear, "_choose", lambda *_: ByRows([torch.nn.functional.linear]))
    runner.model.logits(decodes(2, 5))
    with mock.patch.object(Kernel, "__call__", side_effect=AssertionError("a launch from Python")):
        replayed = runner.model.logits(decodes(2, 17))
    assert torch.equal(replayed, runner.model.logits(decodes(2, 17), eager=True))


def test_block_tables_may_outgrow_those_that_were_recorded(runner):
    runner.model.logits(decodes(1, 5))
    long = [ScheduledChunk([7], 70_000, [1] * 4_375 + [7], GREEDY)]
    for chunks in (long, long, decodes(1, 6)):
        assert torch.equal(runner.model.logits(chunks), runner.model.logits(chunks, eager=True))


def test_a_replay_holds_through_a_sleep(runner):
    first = [ScheduledChunk([9], 0, [8], GREEDY)]
    before = runner.model.logits(first)
    runner.resize(runner.footprint.overhead)
    runner.resize(runner.footprint.maximum)
    assert torch.equal(runner.model.logits(first), before)


@pytest.mark.long
@pytest.mark.parametrize("name", ["phi-4-mini", "gemma 3", "gemma 4", "mixtral", "granite 4 hybrid"])
def test_a_family_answers_the_same_with_replays_as_without(name, tmp_path):
    """The steps of Mixtral and of the Granite hybrid cannot be recorded."""
    save_tiny(name, tmp_path)

    def answers(*, replayed):
        with worker_with(setup_of(tmp_path, "bfloat16")) as worker:
            if not replayed:
                worker.loop.runner.model.replays = None
            orders = [worker.order(list(range(3, 3 + length)), 70 - length) for length in (5, 30, 60)]
            return [[token.token for token in answer] for answer in worker.answers(orders)]

    assert answers(replayed=True) == answers(replayed=False)
