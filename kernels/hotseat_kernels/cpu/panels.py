"""The tile that the product of many rows and attention over many queries are made of.

A panel is float32 [depth, COLUMNS]: that many rows of a matrix, transposed. A tile multiplies a few rows of
another matrix by it, a number at a time, so it never sums across lanes.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from hotseat_kernels.cpu.host import LANES, REGISTERS
from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable

# A tile's sums fill three quarters of the registers.
ROWS, COLUMNS = REGISTERS * 3 // 8, 2 * LANES


def pack(
    code: Code,
    rows: Pointer,
    stride: Value | int,
    panel: Pointer,
    depth: Value | int,
    places: Sequence[int] = (),
) -> None:
    """Makes a panel of `COLUMNS` rows that are `stride` apart, and whose depth is a number of whole quads.

    In bfloat16 a quad holds eight numbers. If each run of the rows' numbers is out of order, `places` says
    where in the run they belong.
    """
    paired = rows.dtype == torch.bfloat16
    size = 2 * QUAD if paired else QUAD
    places = places or range(size)
    for k in code.range(0, depth, len(places)):
        for half in code.range(0, COLUMNS, LANES):
            for at in range(0, len(places), size):
                starts = [rows + (half + row) * stride + k + at for row in range(LANES)]
                quads = [start.load_pairs(QUAD) if paired else start.load(QUAD) for start in starts]
                columns = _transposed([Value.joined(quads[i::QUAD]) for i in range(QUAD)])
                if paired:
                    columns = [column.widened(odd) for column in columns for odd in (False, True)]
                for place, column in zip(places[at:], columns, strict=False):
                    (panel + k * COLUMNS + half + place * COLUMNS).store(column)


def unpack(code: Code, panel: Pointer, rows: Pointer, depth: int) -> None:
    """Undoes `pack`, into [COLUMNS, depth]."""
    for half in code.range(0, COLUMNS, LANES):
        for k in code.range(0, depth, QUAD):
            columns = [(panel + (k + i) * COLUMNS + half).load(LANES) for i in range(QUAD)]
            for i, quads in enumerate(_transposed(columns)):
                for at in range(0, LANES, QUAD):
                    (rows + half * depth + k + (at + i) * depth).store(quads.lanes(range(at, at + QUAD)))


def multiply(
    code: Code,
    first: Sequence[Value],
    rows: Pointer,
    apart: int,
    panel: Pointer,
    depth: Value | int,
    *,
    stride: int = 1,
    run: int = 1,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Value]:
    """Returns each float32 row's product with the panel, added to its `first`.

    The rows begin `apart`. A row's numbers lie in runs of `run`, which must divide the depth, and number `k`
    begins one at `k * stride`. The code of `meanwhile` goes beside each run's.
    """
    sums = [Variable(vector) for vector in first]
    for k in code.range(0, depth, run, hot=True):
        numbers, vectors = rows + k * stride, panel + k * COLUMNS
        meanwhile()
        for i in range(run):
            vector = (vectors + i * COLUMNS).load(COLUMNS)
            for row, total in enumerate(sums):
                total.now += vector * numbers[row * apart + i]
            code.forget_loads()
    return [total.now for total in sums]


def tiles(code: Code, size: int) -> Iterator[tuple[Value | int, int]]:
    """Covers `size` rows with tiles, and yields where each begins and how many rows it has."""
    rows = next((rows for rows in range(ROWS, ROWS // 2, -1) if not size % rows), ROWS)
    yield from ((first, rows) for first in code.range(0, size - size % rows, rows))
    if size % rows:
        yield size - size % rows, size % rows


def _transposed(vectors: list[Value]) -> list[Value]:
    """Transposes the square that four vectors have in each quad."""
    low, high = (
        [vectors[i].mixed(vectors[i + 1], picks) for i in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [one.mixed(other, picks) for one, other in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
