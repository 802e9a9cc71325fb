"""LoRA adapters on the GPU's path: compiled for real GPUs, captured, and served through graphs."""

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.ipc.messages import Resize
from hotseat_engine.models.adapters import SlotLayout, Slots
from hotseat_engine.scheduler.batch import ScheduledChunk
from tests.adapters import write_tiny_adapter
from tests.engine.adapted import with_adapters
from tests.engine.tiny import GREEDY, tiny_setup
from tests.engine.worker.inprocess import worker_with
from tests.standins.cuda_process import in_cuda_process

# The shapes that `write_tiny_adapter` is for.
SHAPE = {"hidden": 32, "inner": 64, "layers": 2, "heads": 2, "kv_heads": 1, "head_dim": 16}
LIMITS = {"max_model_len": 16, "max_num_seqs": 2, "max_batch_tokens": 6}


def served(folder, device):
    """The tokens of the base model and of two adapters that share one slot, with a sleep on the way."""
    setup = tiny_setup(folder, device, shape=SHAPE, limits=LIMITS)
    folders = [write_tiny_adapter(folder / str(seed), seed=seed) for seed in (1, 2)]
    with with_adapters(setup, folders, "--max-loras=1") as (setup, stored), worker_with(setup) as worker:

        def sleep_once():
            if worker.steps == 1:
                worker.send(Resize(worker.loop.runner.footprint.overhead))
                worker.send(Resize(setup.largest_grant))

        orders = [replace(worker.order([5, 6], 3), adapter=adapter) for adapter in (None, *stored)]
        tokens = [tuple(token.token for token in made) for made in worker.answers(orders, sleep_once)]
        runner = worker.loop.runner
        assert runner.problem is None and (device == "cpu" or runner.model.graphs)
    assert len(set(tokens)) == 3
    return tokens


@pytest.mark.long
@in_cuda_process
def test_adapters_give_through_the_interpreter_and_replayed_graphs_what_they_do_on_the_cpu(tmp_path):
    from tests.standins.cuda_runtime import cuda_runtime

    expected = served(tmp_path, "cpu")
    with cuda_runtime() as runtime:
        assert served(tmp_path, "cuda:0") == expected
        assert runtime.replays


@pytest.mark.gpu
def test_adapters_give_on_a_gpu_what_they_do_on_the_cpu(tmp_path):
    assert served(tmp_path, "cuda:0") == served(tmp_path, "cpu")


def with_slots(name, rank=64):
    from tests.engine.worker.shapes import SPECS, meta_model

    return meta_model(SPECS[name], Slots(8, SlotLayout.of(SPECS[name]).size_at(rank), rank))


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *(("granite-8b", each) for each in (80, 90, 100, 120)),
        ("qwen3-next", 89),
        ("smollm2-135m-float32", 86),
    ],
)
@pytest.mark.long
def test_the_kernels_compile_within_shared_memory_and_without_spills(name, capability, tmp_path):
    from hotseat_engine.worker.execution.kernel_checks import trials_of
    from hotseat_kernels.triton.kernels import TRITON
    from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources
    from tests.standins.launches import compiled_for

    model = with_slots(name)
    with compiled_for(capability) as kernels:
        for check, trial in trials_of(model.decoder, torch.device("cpu"), 64):
            if check == "lora":
                trial(TRITON)
    assert {kernel.name for kernel in kernels.values()} == {"_shrink", "_expand"}
    for kernel in kernels.values():
        used = resources(kernel, tmp_path)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)


@pytest.mark.long
def test_a_warmed_model_compiles_nothing_for_its_adapters_while_it_serves():
    from hotseat_kernels.triton.kernels import TRITON
    from tests.engine.worker.execution.test_compiled import warm_up
    from tests.standins.launches import specializations

    model = with_slots("granite-8b")
    model.kernels = TRITON
    with specializations() as kernels:
        warm_up(model)
        warmed = set(kernels)
        for counts in ([1], [1, 1, 16], [1] * 16, [4096]):
            model.logits([ScheduledChunk([1] * n, 0, [1] * 256, GREEDY, adapter=3) for n in counts])
    assert kernels == warmed


def test_one_graph_serves_every_mix_of_adapters():
    from hotseat_engine.worker.execution.graphs import PaddedStep
    from hotseat_kernels.triton.kernels import TRITON
    from tests.engine.worker.execution.test_graphs import captured

    step = PaddedStep(with_slots("granite-8b").decoder, TRITON, 8, 4096)
    mixed = [ScheduledChunk([7], 5, [1 + i], GREEDY, adapter=slot) for i, slot in enumerate((3, 0, 8, 3))]
    launches, _ = with_padding_alone = captured(step, [], 8)
    # The embedding, and four linear layers in each of two layers.
    assert [launch[0] for launch in launches].count("_expand") == 9
    assert captured(step, mixed, 8) == with_padding_alone
    assert captured(step, mixed, 8, prefills=2) == captured(step, [], 8, prefills=2)
