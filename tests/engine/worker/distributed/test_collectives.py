"""Two GPU ranks over the stand-in driver, with gloo in NCCL's place; and the same on real GPUs."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.models.sharding import sharded
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.selftest.random_model import llama_shaped, setup_for, write_weights
from hotseat_engine.worker.distributed.peers import Peers
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.reference.kernels import REFERENCE
from tests.asking import at_once
from tests.engine.tiny import GREEDY, TINY, generate, prompts
from tests.processes import engine_alone
from tests.standins.cuda_process import exit_codes
from tests.standins.cuda_runtime import CONTEXT, RESIDENT, UUIDS, MiB, cuda_runtime

SPEC = llama_shaped("float32", **TINY | {"layers": 1, "heads": 2, "vocab": 15_000})
LIMITS = {"max_model_len": 24, "max_num_seqs": 2, "max_batch_tokens": 8}
# What NCCL takes on each rank, once it has been used.
BUFFERS = [100 * MiB, 300 * MiB]


def be_rank(rank, folder, files, expected):
    from hotseat_kernels.triton import kernels

    setup = setup_for(sharded(SPEC, 2).for_rank(rank), files, UUIDS[rank], **LIMITS)
    peers = Peers.meet(rank, 2, os.open(folder / "rendezvous", os.O_RDWR | os.O_CREAT))
    with (
        cuda_runtime() as runtime,
        mock.patch.object(kernels, "TRITON", REFERENCE),
        mock.patch.object(dist, "new_group", return_value=dist.group.WORLD) as new_group,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        runtime.processes = lambda: {
            1: CONTEXT + RESIDENT + runtime.driver.used + BUFFERS[rank] * all_reduce.called
        }
        runner = Runner(replace(setup, enforce_eager=True), peers)
        asked = new_group.call_args.kwargs
        assert (asked["backend"], asked["device_id"].index, os.environ["NCCL_SOCKET_IFNAME"]) == (
            "nccl",
            rank,
            "=lo",
        )
        assert CONTEXT + RESIDENT + max(BUFFERS) < runner.footprint.overhead < setup.footprint.overhead
        assert generate(runner, prompts(5, 2), 3) == expected
        # Only rank 0 knows the token that a step is fed.
        fed = runner.forward([ScheduledChunk([0], 0, [1], GREEDY)], fed=torch.tensor([0 if rank else 9]))
        assert torch.equal(fed.logits, runner.forward([ScheduledChunk([9], 0, [1], GREEDY)]).logits)

        runner.resize(runner.footprint.overhead)
        resize = runner.model.resize if rank == 0 else mock.Mock(side_effect=[OutOfMemory("taken"), None])
        with mock.patch.object(runner.model, "resize", resize), pytest.raises(OutOfMemory, match="on rank 1"):
            runner.resize(runner.footprint.minimum)
        assert runtime.driver.used == 0
        assert generate(runner, prompts(5, 2), 3) == expected

        runner.close()
        with mock.patch.object(kernels, "TRITON", None if rank else REFERENCE):
            runner = Runner(setup, peers)
        assert (runner.problem.reason, runner.model.graphs) == ("KernelsFailed", None)
        assert "another rank's check failed" in runner.problem.message
        assert generate(runner, prompts(5, 2), 3) == expected


def test_gpu_ranks_book_the_larger_measure_and_wake_and_fall_back_together(tmp_path):
    files = write_weights(SPEC, tmp_path)
    expected = generate(Runner(setup_for(SPEC, files, "cpu", **LIMITS)), prompts(5, 2), 3)
    given = {"folder": tmp_path, "files": files, "expected": expected}
    assert exit_codes(be_rank, [given | {"rank": rank} for rank in range(2)]) == [0, 0]


@pytest.mark.gpu
def test_two_real_gpus_give_the_cpus_answers_also_after_a_sleep_and_a_lost_rank(tmp_path, tiny_model):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    with engine_alone(tmp_path, tiny_model, "--device=cpu:64Mi") as engine:
        expected = at_once(engine.api, 8)
    with engine_alone(tmp_path, tiny_model, "-tp=2", "--device=cuda", "--enable-sleep-mode") as engine:
        assert (at_once(engine.api, 8), engine.metric("hotseat_degraded")) == (expected, 0)
        assert [engine.http(path, b"")[0] for path in ("/sleep", "/wake_up")] == [200, 200]
        assert at_once(engine.api, 8) == expected
        engine.workers[-1].kill()
        assert at_once(engine.api, 8) == expected
