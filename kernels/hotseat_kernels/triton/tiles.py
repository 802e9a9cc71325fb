"""The sizes that kernels are compiled with. `benchmarks/tiles.py` times the choices on a GPU.

None outgrows shared memory, from sm_80 to sm_120. docs/internals/kernels.md names the one that spills.
"""

from typing import NamedTuple

import torch
import triton


class Tiles(NamedTuple):
    """A program's rows, the columns that it takes at a time, and how it is launched."""

    rows: int
    columns: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The size of a tile's side that holds this many. Each side of a `tl.dot` is at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


def prefill(width: int, dtype: torch.dtype) -> Tiles:
    """The rows are queries and the columns are keys, for heads of this width."""
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 2)
    if width > 256:
        return Tiles(32, 16, 8, 2)
    # Hopper's matrix instructions take 64 rows for each four warps, and their operands from shared memory.
    if _is_hopper():
        return Tiles(128, 64 if width <= 128 else 32, 8, 3)
    return Tiles(64, 32, 4 if width <= 128 else 8, 3)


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
    rows = min(padded(rows), 64 if width <= 128 else 32)
    return Tiles(rows, 64 if width <= 64 else 32, 4 if width <= 128 else 8, 3)


def experts(dtype: torch.dtype) -> Tiles:
    """The rows are the tokens that chose one expert, and the columns are that expert's outputs."""
    return Tiles(16 if dtype == torch.float32 else 64, 64, 4, 3)


def quantized(tokens: int, dtype: torch.dtype, gathers: bool) -> Tiles:
    """The rows are tokens, and the columns are outputs. A product `gathers` the scale of each weight."""
    if dtype == torch.float32:
        return Tiles(16, 32, 4, 2)
    if tokens <= 64 or gathers:
        return Tiles(8 if tokens <= 8 else 32 if tokens <= 32 else 64, 64, 4, 3)
    return Tiles(128, 128, 8 if _is_hopper() else 4, 3)


def quantized_experts(tokens: int, dtype: torch.dtype, gathers: bool) -> Tiles:
    """Each expert gets only some of the tokens, so its tiles are smaller."""
    return quantized(8 if tokens <= 64 else 64, dtype, gathers)


def quantized_depth(tile: Tiles, dtype: torch.dtype, gathers: bool) -> int:
    """How many inputs a quantized product takes at a time."""
    if gathers or dtype == torch.float32 or tile.rows * tile.columns > 2048 * tile.warps:
        return 32
    return 256 if tile.rows <= 8 else 128 if tile.rows <= 32 else 64


def delta_rule() -> Tiles:
    """The rows are a head's values, and the column is one token. A single warp sums without shared memory."""
    return Tiles(8, 1, 1, 3)


def _is_hopper() -> bool:
    """Triton's interpreter has no GPU to ask, and counts as Hopper."""
    return bool(
        triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == 90
    )
