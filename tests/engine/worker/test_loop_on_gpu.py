"""That steps overlap with the host's work, which only hardware can show."""

from unittest import mock

import pytest
import torch

from hotseat_engine.ipc.messages import LogitsParams, SamplingParams
from hotseat_engine.memory.transfers import Download
from hotseat_engine.scheduler.scheduler import Scheduler
from tests.engine.tiny import prompts, tiny_setup
from tests.engine.worker.inprocess import worker_with

pytestmark = pytest.mark.gpu
SHAPE = {"vocab": 5000, "hidden": 512, "inner": 1024, "layers": 4, "heads": 8, "kv_heads": 2, "head_dim": 64}
LIMITS = {"max_model_len": 128, "max_num_seqs": 8, "max_batch_tokens": 32}
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(1.0, seed=1),
    SamplingParams(1.0, top_p=0.9, seed=2),
    SamplingParams(1.0, top_k=20, min_p=0.01, seed=3),
]
# Some 10 ms, which is longer than the host takes to launch a step.
BUSY_CYCLES = 20_000_000


def tokens_of(worker, between_steps=lambda: None):
    """The sequences end one after another."""
    starts = zip(prompts(40, 1, 13, 7), SAMPLINGS, strict=True)
    orders = [worker.order(start, 20 + 7 * i, sampling) for i, (start, sampling) in enumerate(starts)]
    orders.append(worker.order([3] * 70, 9, logits_params=LogitsParams(70, frequency_penalty=1.0)))
    return [[token.token for token in answer] for answer in worker.answers(orders, between_steps)]


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_steps_never_synchronize_and_give_the_tokens_of_a_loop_that_does(eager, tmp_path):
    setup = tiny_setup(
        tmp_path, "cuda:0", shape=SHAPE, limits=LIMITS, enforce_eager=eager, prefix_caching=False
    )
    waits, wait = [], Download.wait

    def noting(download):
        # The next step has been launched, and the GPU has yet to finish this one.
        waits.append(launches.call_count == len(waits) + 2 and not download.arrived())
        return wait(download)

    def keep_busy():
        torch.cuda.set_sync_debug_mode("error")
        torch.cuda._sleep(BUSY_CYCLES)

    with worker_with(setup) as worker:
        runner = worker.loop.runner
        assert runner.problem is None
        with mock.patch.object(Scheduler, "schedule_ahead", lambda *_: ([], [])):
            expected = tokens_of(worker)
        try:
            with (
                mock.patch.object(Download, "wait", noting),
                mock.patch.object(runner, "forward", wraps=runner.forward) as launches,
            ):
                assert tokens_of(worker, keep_busy) == expected
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum(waits) == 0 if eager else sum(waits) > len(waits) / 2
