"""What only hardware can show. These need a CUDA GPU, and no network."""

from contextlib import closing

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.memory.arena import OutOfMemory
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.selftest import selftest
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.trials import distance
from tests.engine.references import TINY_MODELS, save_tiny
from tests.engine.tiny import (
    GREEDY,
    generate,
    next_after_a_sleep,
    prompts,
    setup_of,
    tiny_setup,
    with_host_kv,
)
from tests.kernels.cases import SHAPES, STEPS, assert_attention_matches, assert_match_references

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
SHAPE = {"hidden": 512, "inner": 1024, "layers": 4, "heads": 8, "kv_heads": 2, "head_dim": 64}
LIMITS = {"max_model_len": 128, "max_num_seqs": 40, "max_batch_tokens": 256}


@pytest.fixture
def setup(tmp_path):
    return tiny_setup(tmp_path, "cuda:0", shape=SHAPE, limits=LIMITS)


@every_type
@pytest.mark.parametrize("shape", SHAPES)
def test_kernels_match_their_references(shape, dtype):
    assert_match_references(shape, dtype, "cuda")


@every_type
@pytest.mark.parametrize("step", STEPS)
def test_attention_matches_its_reference(step, dtype):
    assert_attention_matches(STEPS[step], dtype, "cuda")


@pytest.mark.parametrize(
    "sampling", [GREEDY, SamplingParams(1.0, 0.9, 50, seed=7), SamplingParams(1.0, 0.9, seed=7)]
)
def test_a_gpu_named_by_uuid_gives_the_cpus_tokens_in_float32(sampling, setup):
    starts = prompts(40, 1, 13, 7, 22)
    expected = generate(Runner(replace(setup, device="cpu")), starts, 12, sampling=sampling)
    with closing(Runner(replace(setup, device=f"GPU-{torch.cuda.get_device_properties(0).uuid}"))) as runner:
        assert runner.problem is None
        assert generate(runner, starts, 12, sampling=sampling) == expected


@pytest.mark.parametrize("name", TINY_MODELS)
def test_each_family_passes_its_checks_and_gives_the_cpus_tokens(name, tmp_path):
    save_tiny(name, tmp_path)
    starts = prompts(40, 1, 13)
    with closing(Runner(setup_of(tmp_path, device="cuda:0", draft_tokens=2))) as runner:
        assert runner.problem is None
        assert generate(runner, starts, 12) == generate(Runner(setup_of(tmp_path)), starts, 12)


def test_graphs_match_eager_on_both_sides_of_every_size(setup):
    with closing(Runner(setup)) as runner:
        runner.resize(runner.footprint.maximum)
        model = runner.model
        model.decoder.cache[: model.blocks].normal_()
        for count in range(1, LIMITS["max_num_seqs"] + 1):
            chunks = [
                ScheduledChunk([count + i], 3 * i, list(range(1 + 8 * i, 9 + 8 * i)), GREEDY)
                for i in range(count)
            ]
            assert distance([model.logits(chunks)], [model.logits(chunks, eager=True)]) < 1e-4


@pytest.mark.parametrize("level", [1, 2])
def test_many_sleeps_give_the_same_tokens_and_leak_nothing(level, setup):
    with closing(Runner(replace(setup, sleep_level=level))) as runner:
        before, footprint, free = generate(runner, prompts(9, 20), 4), runner.footprint, []
        for cycle in range(200):
            runner.resize(footprint.overhead + cycle % 3 * footprint.chunk)
            assert generate(runner, prompts(9, 20), 4) == before
            runner.resize(footprint.overhead)
            free.append(torch.cuda.mem_get_info()[0])
        assert free[1] - free[-1] <= footprint.chunk


@pytest.mark.parametrize("level", [1, 2])
def test_kv_comes_back_from_pinned_memory_after_a_sleep(level, setup):
    with closing(Runner(with_host_kv(replace(setup, sleep_level=level), 3))) as runner:
        for start in prompts(20, 25, 32):
            assert [next_after_a_sleep(runner, start)] == generate(runner, [start], 1)
        assert runner.model.copy_rate.value > 0


def test_a_grant_larger_than_the_gpu_is_rolled_back(setup):
    total = torch.cuda.get_device_properties(0).total_memory
    sequences = (
        2 * total // (setup.footprint.blocks_for(LIMITS["max_model_len"]) * setup.footprint.block_bytes)
    )
    footprint = replace(setup.footprint, chunk=2**28, max_num_seqs=sequences)
    with closing(Runner(replace(setup, footprint=footprint, largest_grant=2 * total))) as runner:
        size, before = runner.model.arena.size, runner.run([ScheduledChunk([1, 2], 0, [1], GREEDY)])
        with pytest.raises(OutOfMemory):
            runner.resize(2 * total)
        assert runner.model.arena.size == size
        assert runner.run([ScheduledChunk([1, 2], 0, [1], GREEDY)]) == before


def test_the_selftest_passes():
    assert selftest("cuda:0")
