"""The product that the float32 linear layer and packed attention are made of.

A panel is float32 [depth, LANES]: that many rows of a matrix, transposed. A tile multiplies a few rows of
another matrix by it, a number at a time, so it reads those rows where they lie and never sums across lanes.
"""

from collections.abc import Sequence

from hotseat_kernels.cpu.language import Code, Pointer, Value, Variable

# A tile's sums fill 12 of AVX2's 16 registers.
ROWS, LANES = 6, 16
# Numbers are transposed in squares of this side.
SQUARE = 8


def pack(
    code: Code, rows: Sequence[Pointer], panel: Pointer, depth: int, ahead: Pointer | None = None
) -> None:
    """Makes a panel of `LANES` rows, whose depth `SQUARE` must divide. It prefetches as much `ahead`."""
    for k in code.range(0, depth, SQUARE):
        if ahead is not None:
            for line in range(SQUARE):
                (ahead + k * LANES + line * LANES).prefetch()
        for half in range(0, LANES, SQUARE):
            columns = _transposed([(row + k).load(SQUARE) for row in rows[half : half + SQUARE]])
            for i, column in enumerate(columns):
                (panel + k * LANES + (i * LANES + half)).store(column)


def unpack(code: Code, panel: Pointer, rows: Pointer, depth: int) -> None:
    """Undoes `pack`, into [LANES, depth]."""
    for half in code.range(0, LANES, SQUARE):
        for k in code.range(0, depth, SQUARE):
            columns = [(panel + (k + i) * LANES + half).load(SQUARE) for i in range(SQUARE)]
            for i, row in enumerate(_transposed(columns)):
                (rows + (half + i) * depth + k).store(row)


def multiply(
    code: Code,
    first: Sequence[Value],
    rows: Sequence[Pointer],
    panel: Pointer,
    depth: Value | int,
    *,
    stride: int = 1,
    unroll: int = 1,
) -> list[Value]:
    """Returns each float32 row's product with the panel, added to its `first`.

    A row's numbers are `stride` apart. `unroll` must divide the depth.
    """
    sums = [Variable(vector) for vector in first]
    for k in code.range(0, depth, unroll):
        for i in range(unroll):
            vector = (panel + k * LANES + i * LANES).load(LANES)
            for total, row in zip(sums, rows, strict=True):
                total.now += vector * (row + k * stride)[i * stride]
            code.forget_loads()
    return [total.now for total in sums]


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round pairs the vectors, and mixes each pair in a way that x86 has instructions for."""
    for apart, low, offset in (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), 2),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), 2),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), 4),
    ):
        for i in (i for i in range(SQUARE) if not i & apart):
            pair = Value.joined([rows[i], rows[i + apart]])
            rows[i], rows[i + apart] = pair.lanes(low), pair.lanes([lane + offset for lane in low])
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
