"""The quantized kernels on a worker: compiled for real GPUs, captured in graphs, and within the footprint."""

import re

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine.models.formats.quantized.spec import Quantization
from hotseat_engine.models.formats.quantized.storage import Storage, StoredTensor
from hotseat_engine.models.layout import matrices
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.execution.graphs import PaddedStep
from hotseat_engine.worker.execution.kernel_checks import trials_of
from hotseat_engine.worker.runner import Runner
from hotseat_kernels.checks.matrices import SCHEMES
from hotseat_kernels.checks.trials import Trials
from hotseat_kernels.reference.kernels import REFERENCE
from hotseat_kernels.reference.quantized import SCRATCH_BYTES
from hotseat_kernels.triton.kernels import TRITON
from tests.engine.models.test_footprint import Allocations
from tests.engine.tiny import GREEDY, generate, prompts, tiny_setup
from tests.engine.worker.execution.test_compiled import SHARED_MEMORY, resources, warm_up
from tests.engine.worker.execution.test_graphs import captured
from tests.engine.worker.shapes import SPECS, meta_model
from tests.standins.cuda_process import in_cuda_process
from tests.standins.cuda_runtime import UUIDS, cuda_runtime
from tests.standins.launches import compiled_for, specializations

META = torch.device("meta")


def in_fp8(spec):
    """As `--quantization fp8` makes it, but for every matrix."""
    slices = [taken for matrix in matrices(spec.weights()).values() for taken in matrix.slices]
    storages = {
        (taken.source, taken.whole_shape): Storage(
            shape=taken.whole_shape,
            encoding="fp8",
            codes=StoredTensor(".weight", taken.whole_shape, "F32"),
            scales=None,
            block=(1, taken.inputs),
            transposed=taken.transposed,
        )
        for taken in slices
    }
    return replace(spec, format=Quantization.of(storages))


def launch_each_tile(name, dtype=torch.bfloat16):
    """Granite 8B's largest matrix, and gpt-oss's experts, whose width no tile divides."""
    trials, scheme = Trials(dtype, META), SCHEMES[name]
    trials.quantized_linear(scheme.random((25600, 4096), META))(TRITON)
    stacks = [scheme.random((32, rows, 2880), META) for rows in (5760, 2880)]
    biases = tuple(torch.empty(32, rows, dtype=dtype, device=META) for rows in (5760, 2880))
    trials.experts(*stacks, 4, (1.702, 7.0), biases)(TRITON)


def assert_fit(kernels, capability, folder):
    for kernel in kernels.values():
        used = resources(kernel, folder)
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert used["STACK"] == used["LOCAL"] == 0, (kernel.name, used)
        assert not re.search(r"mma\S*tf32", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize(("name", "capability"), [("fp8 blocks", 80), ("AWQ", 90)])
def test_one_tokens_product_loads_16_bytes_at_once_and_runs_on_tensor_cores(name, capability, tmp_path):
    with compiled_for(capability) as kernels:
        Trials(torch.bfloat16, META).quantized_linear(SCHEMES[name].random((4096, 4096), META), None, [1])(
            TRITON
        )
    ptx = {kernel.name: kernel.asm["ptx"] for kernel in kernels.values()}
    assert set(ptx) == {"_quantized"}
    assert re.search(r"cp\.async\.cg.*0x10", ptx["_quantized"])
    assert "mma.sync" in ptx["_quantized"]
    # The unpacked weights would take 32Ki more, if they passed through shared memory.
    assert all(kernel.metadata.shared <= 41 * 1024 for kernel in kernels.values())
    assert_fit(kernels, capability, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "capability"),
    [("fp8 blocks", 80), ("GPTQ desc_act", 86), ("fp8", 89), ("MXFP4", 90), ("NVFP4", 100), ("int8", 120)],
)
def test_each_tile_compiles_within_shared_memory_and_without_spills(name, capability, tmp_path):
    with compiled_for(capability) as kernels:
        launch_each_tile(name)
    # There are four tiles for the matrix, and three for each of the experts' two products.
    assert sum(kernel.name == "_quantized" for kernel in kernels.values()) == 10
    assert_fit(kernels, capability, tmp_path)


def test_a_warmed_model_compiles_nothing_while_it_serves_and_its_step_can_be_captured():
    spec = replace(SPECS["qwen3-next"], draft_tokens=0)
    model = meta_model(in_fp8(spec))
    model.kernels, state = TRITON, [1] * model.decoder.plan.state_blocks
    with specializations() as kernels:
        warm_up(model)
        warmed = set(kernels)
        for counts in ([1], [1] * 16, [1, 33], [65], [2048]):
            model.logits(
                [ScheduledChunk([1] * count, 8192, [1] * 640, GREEDY, state=state) for count in counts]
            )
    assert kernels == warmed

    step = PaddedStep(model.decoder, TRITON, 8, 4096)
    chunks = [
        ScheduledChunk([7 + i], 1000 * i + 5, list(range(1, 257)), GREEDY, state=state) for i in range(3)
    ]
    launches, _ = with_padding_alone = captured(step, [], 8)
    assert "_quantized" in {name for name, *_ in launches}
    assert captured(step, chunks, 8) == with_padding_alone


def test_layers_that_differ_only_in_their_weights_share_a_check():
    names = [name for name, _ in trials_of(meta_model(in_fp8(SPECS["granite-8b"])).decoder, META, 16)]
    # Two layers of four matrices, and the head unless it is tied.
    assert names.count("fp8 product") == 4 + (not SPECS["granite-8b"].tied_embeddings)


@pytest.mark.parametrize("tokens", [1, 8192])
@pytest.mark.parametrize("name", SCHEMES)
def test_the_reference_needs_no_more_than_its_scratch_however_large_the_matrix(name, tokens):
    weight = SCHEMES[name].random((600, 4096), META)
    x = torch.empty(tokens, 4096, device=META)
    with Allocations() as allocations:
        out = REFERENCE.quantized_linear(x, weight)
    assert 0 < allocations.peak - out.nbytes - x.nbytes * (weight.order is not None) <= SCRATCH_BYTES


def test_a_quantized_float32_model_gets_the_cpus_compiled_product_and_generates_the_same(tmp_path):
    setup = tiny_setup(tmp_path)
    setup = replace(setup, spec=in_fp8(setup.spec))
    fast, plain = Runner(setup), Runner(replace(setup, reference_kernels=True))
    assert fast.model.kernels.quantized_linear is not REFERENCE.quantized_linear
    assert generate(fast, prompts(14, 1), 4) == generate(plain, prompts(14, 1), 4)


@pytest.mark.long
@in_cuda_process
def test_a_quantized_model_generates_through_the_kernels_and_graphs_what_it_does_on_the_cpu(tmp_path):
    limits = {"max_model_len": 24, "max_num_seqs": 2, "max_batch_tokens": 8}
    setup = tiny_setup(tmp_path, UUIDS[1], shape={"heads": 1, "layers": 1}, limits=limits)
    setup, starts = replace(setup, spec=in_fp8(setup.spec)), prompts(5, 1)
    expected = generate(Runner(replace(setup, device="cpu", image_fd=None, memory_fd=None)), starts, 3)
    with cuda_runtime():
        runner = Runner(setup)
        assert (runner.problem, runner.model.kernels) == (None, TRITON)
        assert generate(runner, starts, 3) == expected
