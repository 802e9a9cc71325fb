"""The sizes that kernels are compiled with. `benchmarks/tiles.py` times the choices on a GPU.

They are chosen to fit in registers and shared memory, from sm_80 to sm_120.
"""

from typing import NamedTuple

import torch
import triton
from triton.language.target_info import cuda_capability_geq

_ALL_REGISTERS = 255


class Tiles(NamedTuple):
    """A program's rows, the columns that it takes at a time, and how it is launched."""

    rows: int
    columns: int
    warps: int
    stages: int
    # How many inputs a matrix product takes at a time.
    depth: int = 0


def padded(size: int) -> int:
    """The size of a tile's side that holds this many. Each side of a `tl.dot` is at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


def prefill(width: int, dtype: torch.dtype, fp8: bool = False) -> Tiles:
    """The rows are queries and the columns are keys, for heads of this width. The keys may be in `fp8`."""
    if fp8:
        tile = prefill(width, dtype)
        # The largest tiles for their warps leave registers to widen only this many keys.
        is_full = tile.rows * width > (2**14 if tile.warps == 8 else 2**12)
        return tile._replace(columns=16) if is_full else tile
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 2)
    if width > 256:
        return Tiles(32, 16, 8, 2)
    # Hopper's matrix instructions take 64 rows for each four warps, and their operands from shared memory.
    if _is_hopper():
        return Tiles(128, 64 if width <= 128 else 32, 8, 3)
    return Tiles(64, 32, 4 if width <= 128 else 8, 3)


def prefill_registers(width: int) -> int | None:
    """ptxas spills narrow heads unless it may use all registers, and the widest heads if it may."""
    return _ALL_REGISTERS if width <= 256 else None


def packed(width: int, dtype: torch.dtype) -> Tiles:
    """As for a prefill, but with fewer queries for narrow heads: their models mostly get short texts."""
    if width > 64 or dtype == torch.float32:
        return prefill(width, dtype)
    return Tiles(64, 64 if width <= 32 or _is_hopper() else 32, 4, 3)


def decode(width: int, dtype: torch.dtype, rows: int = 1) -> Tiles:
    """A decode has `rows`, a group's heads for each token, and the columns are keys.

    The tile holds as many of the rows as registers allow. A third stage reads the table ahead.
    """
    if dtype == torch.float32 or width > 256:
        return Tiles(16, 16, 8, 2)
    rows = min(padded(rows), 64 if width <= (128 if _is_hopper() else 64) else 32)
    return Tiles(rows, 64 if width <= 64 else 32, 4 if width <= 128 else 8, 3)


def decode_registers(width: int, dtype: torch.dtype, fp8: bool) -> int | None:
    """For some shapes ptxas spills a few bytes to fit more programs on an SM, unless it may use them all."""
    if dtype == torch.float32:
        spills = True
    elif fp8:
        spills = width <= 64 or (width == 256 and cuda_capability_geq(10))
    else:
        spills = width >= 256 and not cuda_capability_geq(9)
    return _ALL_REGISTERS if spills else None


def experts(tokens: float, dtype: torch.dtype) -> Tiles:
    """The rows are the tokens that chose one expert, `tokens` on average, and the columns are its outputs."""
    if dtype == torch.float32:
        return Tiles(16, 64, 4, 3, 32)
    # Few tokens are bound by memory, so their tile keeps many weights in flight.
    if tokens <= 16:
        return Tiles(16, 64, 4, 4, 128)
    if tokens <= 64:
        return Tiles(64, 128, 4, 3, 64)
    return Tiles(128, 256 if _is_hopper() else 128, 8, 3, 64)


def quantized(tokens: float, dtype: torch.dtype, gathers: bool) -> Tiles:
    """The rows are tokens, and the columns are outputs. A product `gathers` the scale of each weight."""
    if dtype == torch.float32:
        return Tiles(16, 32, 4, 2, 32)
    if tokens <= 64 or gathers:
        rows, depth = (8, 256) if tokens <= 8 else (32, 128) if tokens <= 32 else (64, 64)
        return Tiles(rows, 64, 4, 3, 32 if gathers else depth)
    return Tiles(128, 128, 8, 3, 64) if _is_hopper() else Tiles(128, 128, 4, 3, 32)


def quantized_experts(tokens: float, dtype: torch.dtype, gathers: bool) -> Tiles:
    """An expert gets `tokens` on average. Each size of tile lengthens a first start, so 32 is left out."""
    return quantized(tokens if tokens <= 8 else max(tokens, 64), dtype, gathers)


def delta_rule() -> Tiles:
    """The rows are a head's values, and the column is one token. A single warp sums without shared memory."""
    return Tiles(8, 1, 1, 3)


def chunks(width: int, dtype: torch.dtype) -> Tiles:
    """The rows are a head's values, and the columns are a chunk's inputs, for keys of this width."""
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 1)
    if width > 128:
        return Tiles(16, 16, 16, 2)
    if _is_hopper():
        return Tiles(32, 64, 4, 3)
    arch = triton.runtime.driver.active.get_current_target().arch
    if arch < 100:
        return Tiles(32, 32, 4, 3)
    # With two warps, sm_100's products stay out of tensor memory, for which Triton 3.6 is known to miss a
    # barrier in such a loop (triton-lang/triton#9871).
    return Tiles(16, 32, 2 if arch < 120 else 4, 3)


def sampling() -> Tiles:
    """The row is one token's logits, and the columns are the most of them that a program holds at a time."""
    return Tiles(1, 4096, 8, 1)


def _is_hopper() -> bool:
    """Triton's interpreter has no GPU to ask, and counts as Hopper."""
    return bool(
        triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90
    )
