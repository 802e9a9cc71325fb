"""The sizes that kernels are compiled with. `benchmarks/tiles.py` times the choices on a GPU.

None spills a register or outgrows shared memory, from sm_80 to sm_120.
"""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    """A program's rows, the columns that it takes at a time, and how it is launched."""

    rows: int
    columns: int
    warps: int
    stages: int


def prefill(width: int, dtype: torch.dtype) -> Tiles:
    """Queries and keys, for heads of this width."""
    if dtype == torch.float32 or width > 256:
        return Tiles(16, 16, 8, 2)
    return (
        Tiles(64, 64, 4, 2) if width <= 64 else Tiles(64, 32, 4, 2) if width <= 128 else Tiles(16, 32, 8, 2)
    )


def decode(width: int, dtype: torch.dtype) -> Tiles:
    """The least heads of a group, and keys."""
    return prefill(width, dtype)._replace(rows=16)


def experts(dtype: torch.dtype) -> Tiles:
    """Choices of one expert, and its columns."""
    return Tiles(16 if dtype == torch.float32 else 64, 64, 4, 3)


def delta_rule() -> Tiles:
    """Values of a head, and tokens."""
    return Tiles(16, 1, 2, 1)
