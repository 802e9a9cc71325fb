"""Chooses the selftest's sizes for a device, and runs its parts in order."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from hotseat_engine.contract import FAST_CAPABILITY
from hotseat_engine.errors import Unservable
from hotseat_engine.ipc.worker_setup import WorkerSetup
from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_engine.selftest import gauges
from hotseat_engine.selftest.checks import Checks, timed_tokens
from hotseat_engine.selftest.kernel_rows import Ceilings, kernel_rows
from hotseat_engine.selftest.loads import Sizes
from hotseat_engine.selftest.random_model import llama_shaped, random_parts, setup_for
from hotseat_engine.selftest.swap import swap_rows
from hotseat_engine.selftest.table import Row
from hotseat_engine.worker.runner import Runner
from hotseat_shared.linux.host_memory import default_cpu_memory
from hotseat_shared.sizes import format_size


@dataclass(frozen=True)
class Scale:
    kernels: Sizes
    model: ModelSpec
    # The length of each of the `sequences` whose steps are timed. The rehearsal uses the whole context.
    length: int
    sequences: int


# The shape of Llama 3 8B on a GPU, and eight layers of a 135M model on the CPU.
ON_GPU = Scale(
    Sizes(),
    llama_shaped(
        "bfloat16", vocab=128256, hidden=4096, inner=14336, layers=32, heads=32, kv_heads=8, head_dim=128
    ),
    length=1024,
    sequences=128,
)
ON_CPU = Scale(
    Sizes(
        tokens=64,
        sequences=4,
        hidden=576,
        inner=1536,
        experts=16,
        expert_hidden=576,
        expert_inner=128,
        schemes=("int4",),
    ),
    replace(
        llama_shaped(
            "bfloat16", vocab=16384, hidden=576, inner=1536, layers=8, heads=9, kv_heads=3, head_dim=64
        ),
        max_positions=2048,
    ),
    length=128,
    sequences=16,
)


def selftest(device: str | None) -> bool:
    """Prints the table, and returns whether all checks passed. By default it tests GPU 0, or else the CPU."""
    failures = 0
    for row in _rows(device or ("cuda:0" if torch.cuda.is_available() else "cpu")):
        print(row, flush=True)
        failures += row.passed is False
    print(f"Checks failed: {failures}." if failures else "All checks passed.")
    return not failures


def _rows(name: str) -> Iterator[Row]:
    try:
        yield from _on_cpu() if name == "cpu" else _on_gpu(name)
    except Unservable as error:
        yield Row("start", str(error), passed=False)


def _on_cpu() -> Iterator[Row]:
    yield Row("device", f"{torch.get_num_threads()} CPU threads; Triton kernels and graphs need a GPU")
    yield from _on(torch.device("cpu"), ON_CPU, _setup(ON_CPU, ON_CPU.model, "cpu"))


def _on_gpu(name: str) -> Iterator[Row]:
    from hotseat_engine.worker.devices.gpu import capability_of, find_gpu

    device = torch.device("cuda", find_gpu(name))
    torch.cuda.set_device(device.index)
    yield Row("device", torch.cuda.get_device_name())
    spec, old = ON_GPU.model, capability_of(device.index) < FAST_CAPABILITY
    if old:
        spec = replace(spec, dtype="float16")
        yield Row("old GPU", f"below sm_{FAST_CAPABILITY}, models serve in float16 on the reference kernels")
    # Each of the two processes pins the weights.
    setup = _fitted(ON_GPU, spec, name, torch.cuda.mem_get_info()[0], default_cpu_memory() // 2)
    yield from _on(device, ON_GPU, replace(setup, reference_kernels=old))


def _fitted(scale: Scale, spec: ModelSpec, device: str, free: int, host: int) -> WorkerSetup:
    """The setup with as many layers as fit beside a sleeping model."""
    setup = _setup(scale, spec, device)
    while len(layers := setup.spec.layers) > 1 and (
        setup.largest_grant + setup.footprint.overhead > free or setup.footprint.weights > host
    ):
        setup = _setup(scale, replace(spec, layers=layers[:-1]), device)
    return setup


def _on(device: torch.device, scale: Scale, setup: WorkerSetup) -> Iterator[Row]:
    spec, dtype = setup.spec, TORCH_DTYPES[setup.spec.dtype]
    yield Row("method", f"torch {torch.__version__}, {spec.dtype}, medians of {gauges.REPEATS}")
    ceilings = Ceilings.of(scale.kernels, dtype, device)
    copy, product = f"{ceilings.moved / 1e9:.0f} GB/s", f"{ceilings.operations / 1e12:.3g} TFLOP/s"
    yield Row("floors", f"a copy moves {copy}, and a matrix product does {product}")
    yield Row("kernels", f"a prefill of {scale.kernels.tokens}, and {scale.kernels.sequences} such decodes")
    fused = device.type == "cuda" and setup.fast_kernels
    yield from kernel_rows(scale.kernels, dtype, device, ceilings, fused=fused)
    if device.type == "cuda":
        # The runner caps the allocator, and would count this cache as its own.
        torch.cuda.empty_cache()
    layers = f"{len(spec.layers)} of {len(scale.model.layers)} layers"
    yield Row("random model", f"{format_size(setup.footprint.weights)}: {layers}, {spec.hidden_size} wide")
    with closing(Runner(setup, parts=random_parts(spec))) as runner:
        yield from Checks(setup, runner, ceilings).rows()
        yield from swap_rows(setup, runner)


def _setup(scale: Scale, spec: ModelSpec, device: str) -> WorkerSetup:
    """A setup whose largest grant holds one longest request, or all the sequences that are timed."""
    context = spec.max_positions
    setup = setup_for(
        spec, [], device, max_model_len=context, max_num_seqs=scale.sequences, max_batch_tokens=scale.length
    )
    return replace(setup, largest_grant=setup.footprint.awake(max(context, timed_tokens(setup))))
