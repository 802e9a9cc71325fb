"""Each kernel's error and speed, beside its reference and the floor that the device sets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from hotseat_engine.selftest.gauges import median_time, timed
from hotseat_engine.selftest.loads import Load, Loads, Sizes
from hotseat_engine.selftest.table import Row, duration
from hotseat_engine.worker.execution.fallback import cause_of
from hotseat_kernels.checks.trials import TOLERANCE, distance
from hotseat_kernels.reference.kernels import REFERENCE

# Calls are queued one behind another for about this long, so that waiting for the device does not count.
_BURST_SECONDS = 0.01


@dataclass(frozen=True)
class Ceilings:
    """A device's peak rates per second: the bytes that a copy moves, and a matrix product's operations."""

    moved: float
    operations: float

    @classmethod
    def of(cls, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> "Ceilings":
        on_gpu = device.type == "cuda"
        # Many CPUs multiply 16-bit numbers far slower than they can widen them.
        x = torch.randn(sizes.tokens, sizes.hidden, dtype=dtype if on_gpu else torch.float32, device=device)
        weight = x.repeat(-(-sizes.inner // sizes.tokens), 1)
        source, target = weight.repeat(2, 4, 1, 1)
        return cls(
            2 * source.nbytes / _seconds(lambda: target.copy_(source), on_gpu=on_gpu),
            2 * len(x) * weight.numel() / _seconds(lambda: x @ weight.T, on_gpu=on_gpu),
        )

    def floor(self, load: Load) -> float:
        return max(load.moved / self.moved, load.operations / self.operations)


def kernel_rows(
    sizes: Sizes, dtype: torch.dtype, device: torch.device, ceilings: Ceilings, *, fused: bool
) -> Iterator[Row]:
    torch.manual_seed(0)
    for load in Loads(sizes, dtype, device):
        floor = f"floor {duration(ceilings.floor(load))}"
        yield fused_row(load, dtype, floor) if fused else plain_row(load, floor, on_gpu=device.type == "cuda")


def plain_row(load: Load, floor: str, *, on_gpu: bool) -> Row:
    return Row(load.name, f"torch {duration(_seconds(lambda: load.run(REFERENCE), on_gpu=on_gpu))}, {floor}")


def fused_row(load: Load, dtype: torch.dtype, floor: str) -> Row:
    from hotseat_kernels.triton.kernels import TRITON

    before = None if load.state is None else load.state.clone()
    expected = load.run(REFERENCE)
    if load.state is not None and before is not None:
        load.state.copy_(before)
    try:
        error = distance(load.run(TRITON), expected)
    except Exception as failure:
        # A worker would serve on the reference kernels, so the other rows are still of use.
        return Row(load.name, cause_of(failure), passed=False)
    fused = duration(_seconds(lambda: load.run(TRITON), on_gpu=True))
    plain = duration(_seconds(lambda: load.run(REFERENCE), on_gpu=True))
    return Row(load.name, f"off by {error:.0e}; {fused}, torch {plain}, {floor}", error <= TOLERANCE[dtype])


def _seconds(work: Callable[[], object], *, on_gpu: bool) -> float:
    timed(work, on_gpu=on_gpu)
    calls = max(round(_BURST_SECONDS / timed(work, on_gpu=on_gpu)), 1)

    def burst() -> None:
        for _ in range(calls):
            work()

    return median_time(burst, on_gpu=on_gpu) / calls
