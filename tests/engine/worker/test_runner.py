"""The runner on the CPU: steps, sleep and wake."""

import math
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.scheduler.batch import BlockCopy, ScheduledChunk
from hotseat_engine.selftest.gauges import anonymous_memory
from hotseat_engine.worker.runner import Runner
from tests.engine.tiny import GREEDY, generate, prompts, tiny_setup

# 47Mi of weights, in 24 chunks.
LARGER = {"hidden": 512, "inner": 1024, "layers": 7}


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("model"), shape=LARGER, limits={"max_num_seqs": 200})


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(1.0, 0.9, 50, seed=7)])
def test_tokens_depend_on_neither_the_batch_nor_the_chunks(sampling, tmp_path):
    runner, starts = Runner(tiny_setup(tmp_path)), prompts(23, 1, 13, 7)
    alone = [generate(runner, [start], 12, chunk=24, sampling=sampling)[0] for start in starts]
    assert generate(runner, starts, 12, sampling=sampling) == alone
    assert len({token for tokens in alone for token in tokens}) > 12


def test_a_sequence_that_is_recomputed_goes_on_as_it_would_have(tmp_path):
    runner, sampling, (start,) = Runner(tiny_setup(tmp_path)), SamplingParams(1.0, seed=3), prompts(9)
    (whole,) = generate(runner, [start], 20, sampling=sampling)
    assert generate(runner, [start + whole[:8]], 12, sampling=sampling) == [whole[8:]]


@pytest.mark.parametrize("kept", [0, 0.4, 1], ids=["asleep", "partly asleep", "dozing"])
def test_a_wake_copies_only_the_missing_weights_and_gives_the_same_tokens(kept, larger):
    runner, footprint = Runner(larger), larger.footprint
    before = generate(runner, prompts(9, 20), 4)
    grant = footprint.overhead + int(kept * (footprint.dozing - footprint.overhead))
    runner.resize(grant)
    assert runner.model.arena.size == footprint.arena(grant)
    with mock.patch.object(runner.model.image, "copy", wraps=runner.model.image.copy) as copy:
        assert generate(runner, prompts(9, 20), 4) == before
    missing = [(footprint.arena(grant), footprint.weights)] if kept < 1 else []
    assert [call.args[1:] for call in copy.call_args_list] == missing


def test_kv_in_the_kept_blocks_survives_growing_and_shrinking(larger):
    runner, (start,) = Runner(larger), prompts(20)
    expected = runner.run([ScheduledChunk(start, 0, [1, 2], GREEDY)])
    assert runner.run([ScheduledChunk(start[:-1], 0, [3, 4], None)]) == []
    runner.resize(10 * larger.largest_grant)
    assert runner.model.blocks == larger.footprint.blocks(larger.largest_grant)
    runner.resize(larger.footprint.minimum)
    assert runner.run([ScheduledChunk(start[-1:], 19, [3, 4], GREEDY)]) == expected
    runner.run([ScheduledChunk(start[:3:-1], 0, [1], None)])
    runner.copy_blocks([BlockCopy("shift", 3, 1)])
    assert runner.run([ScheduledChunk(start[-1:], 19, [1, 4], GREEDY)]) == expected


def test_a_grant_beyond_the_largest_maps_what_was_reserved(larger):
    runner = Runner(replace(larger, largest_grant=larger.footprint.minimum + larger.footprint.chunk))
    runner.resize(larger.footprint.maximum)
    assert (
        runner.model.arena.size == larger.footprint.arena(larger.footprint.minimum) + larger.footprint.chunk
    )


def test_sleep_returns_the_weights_memory_every_time(larger):
    runner, floors = Runner(larger), []
    for _ in range(10):
        generate(runner, prompts(5), 1)
        awake = anonymous_memory()
        runner.resize(larger.footprint.overhead)
        floors.append(anonymous_memory())
        assert awake - floors[-1] >= 0.95 * larger.footprint.weights
    assert floors[-1] - floors[1] < larger.footprint.chunk * 2


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (ScheduledChunk([211], 0, [1], GREEDY), "token 211 is out of range"),
        (ScheduledChunk([3, -1], 0, [1], GREEDY), "token -1 is out of range"),
        (ScheduledChunk([3], 0, [10**6], GREEDY), "block 1000000 is out of range"),
        (ScheduledChunk([3], 16, [1], GREEDY), "not within 1 blocks"),
        (ScheduledChunk([], 0, [1], GREEDY), "not within 1 blocks"),
    ],
)
def test_no_stray_index_reaches_a_kernel(chunk, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Runner(tiny_setup(tmp_path)).run([chunk])


def test_a_step_while_asleep_is_refused_and_does_not_fault(larger):
    runner = Runner(larger)
    runner.resize(larger.footprint.overhead)
    with pytest.raises(ValueError, match="there are 0"):
        runner.run([ScheduledChunk([3], 0, [1], GREEDY)])


def test_nan_fails_only_its_own_sequence_and_does_not_haunt_its_blocks(tmp_path):
    setup = tiny_setup(tmp_path)
    tensors = load_file(setup.weight_files[0])
    tensors["model.embed_tokens.weight"][13] = math.nan
    save_file(tensors, tmp_path / "poisoned.safetensors")
    runner = Runner(replace(setup, weight_files=[str(tmp_path / "poisoned.safetensors")]))
    (sound,) = runner.run([ScheduledChunk([4], 0, [3], GREEDY)])
    assert runner.run([ScheduledChunk([13] * 9, 0, [1], GREEDY), ScheduledChunk([4], 0, [2], GREEDY)]) == [
        None,
        sound,
    ]
    assert runner.run([ScheduledChunk([4], 0, [1], GREEDY), ScheduledChunk([5], 1, [2], GREEDY)])[0] == sound


def test_a_restarted_worker_needs_only_the_image(tmp_path):
    with tempfile.TemporaryFile() as image:
        setup = tiny_setup(tmp_path, image_fd=image.fileno())
        first = Runner(setup)
        before = generate(first, prompts(5), 4)
        Path(setup.weight_files[0]).unlink()
        assert generate(Runner(replace(setup, checksum=first.checksum)), prompts(5), 4) == before


def test_weights_that_changed_since_they_were_inspected_are_named(tmp_path):
    setup = tiny_setup(tmp_path)
    with pytest.raises(Unservable, match=r"lack the tensor model\.layers\.2"):
        Runner(replace(setup, spec=replace(setup.spec, layers=setup.spec.layers * 2)))
    file = Path(setup.weight_files[0])
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(Unservable, match=r"cannot read .*model\.safetensors"):
        Runner(setup)


def test_a_worker_on_the_cpu_imports_nothing_that_it_can_do_without(tmp_path):
    program = """
import sys, msgspec
from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.worker.runner import Runner
runner = Runner(msgspec.json.decode(sys.stdin.read(), type=WorkerSetup))
runner.run([ScheduledChunk([1, 2], 0, [1], SamplingParams(1.0, 0.5))])
print(*sys.modules)
"""
    setup = msgspec.json.encode(tiny_setup(tmp_path))
    modules = subprocess.run(
        [sys.executable, "-c", program], input=setup, capture_output=True, check=True
    ).stdout
    assert not set(modules.decode().split()) & {
        "transformers",
        "triton",
        "torch._dynamo",
        "hotseat_engine.memory.cuda",
    }
