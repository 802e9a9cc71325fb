"""Attention for a run of queries that share their keys, wherever those lie.

Queries lie along the lanes of a panel. So both products read keys and values a number at a time, and the
softmax runs down the lanes' columns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_kernels.cpu.language import QUAD, Code, Pointer, Value, Variable
from hotseat_kernels.cpu.panels import COLUMNS, ROWS, multiply, pack, tiles, unpack

# A run's queries share each block of keys and values, which is widened to float32 once.
QUERIES, _KEYS = 128, 96


@dataclass(frozen=True)
class Run:
    """Up to `QUERIES` queries. The functions take a query's index in the run, or a key's position."""

    size: Value
    # The query's numbers, already scaled.
    query: Callable[[Value], Value]
    sink: Callable[[Value], Value] | None
    # The first position that the query sees, and the end. Neither falls along the run.
    seen: Callable[[Value], tuple[Value, Value]]
    # Where the key and its value begin.
    offset: Callable[[Value], Value]
    # Takes the query's result.
    store: Callable[[Value, Value], None]
    # Given a panel's first query and a key, what is added to that key's scores.
    biases: Callable[[Value, Value], Value] | None = None


@dataclass(frozen=True)
class _Panel:
    """A panel's running softmax. Each query has its highest score so far, and sums relative to that."""

    queries: Pointer
    weighted: Pointer
    highest: Pointer
    mass: Pointer
    # What each query sees, counted from the run's oldest key.
    first_seen: Pointer
    last_seen: Pointer


class RunAttention:
    """Owns a thread's scratch memory, so make it outside any loop. A quad must divide `dim`."""

    def __init__(self, code: Code, keys: Pointer, values: Pointer, dim: int, cap: float) -> None:
        self._code, self._dim, self._cap = code, dim, cap
        self._all_keys, self._all_values = keys, values
        self._fields = [(code.scratch(QUERIES * size), size) for size in (dim, dim, 1, 1, 1, 1)]
        self._keys, self._values = (code.scratch((_KEYS + ROWS) * dim) for _ in range(2))
        self._scores, self._rows = code.scratch(_KEYS * COLUMNS), code.scratch(COLUMNS * dim)

    def __call__(self, run: Run) -> None:
        code, dim, last = self._code, self._dim, run.size - 1
        oldest, stop = run.seen(code.integer(0))[0], run.seen(last)[1]
        for at in code.range(0, run.size, COLUMNS):
            self._begin(run, at, oldest)
        for block in code.range(oldest, stop, _KEYS):
            block_end = (block + _KEYS).at_most(stop)
            # A last tile of keys may reach past the block. Its further scores are never read.
            for i in code.range(0, block_end - block + ROWS):
                offset = run.offset((block + i).at_most(block_end - 1))
                for source, target in ((self._all_keys, self._keys), (self._all_values, self._values)):
                    (target + i * dim).store((source + offset).load(dim))
            for at in code.range(0, run.size, COLUMNS):
                (start, common_end), (common_start, end) = map(
                    run.seen, (at, (at + COLUMNS - 1).at_most(last))
                )
                low, high = start.at_least(block), end.at_most(block_end)
                with code.when(low < high):
                    panel, skipped = self._panel(at), (low - block) * dim
                    self._score(panel, self._keys + skipped, high - low)
                    self._adjust(run, at, low, high)
                    # Only the keys that some of the panel's queries do not see need a mask.
                    self._mask(panel, low, common_start.at_most(high), low, oldest)
                    self._mask(panel, common_end.at_least(low), high, low, oldest)
                    self._take_in(panel, self._values + skipped, high - low)
        for at in code.range(0, run.size, COLUMNS):
            panel = self._panel(at)
            unpack(code, panel.weighted, self._rows, dim)
            for i in code.range(0, (run.size - at).at_most(COLUMNS)):
                run.store(at + i, (self._rows + i * dim).load(dim) * (code.full(1.0) / panel.mass[i]))

    def _panel(self, at: Value) -> _Panel:
        return _Panel(*(field + at * size for field, size in self._fields))

    def _begin(self, run: Run, at: Value, oldest: Value) -> None:
        code, dim, panel = self._code, self._dim, self._panel(at)
        for i in code.range(0, COLUMNS):
            # Lanes past the run's end repeat its last query.
            index = (at + i).at_most(run.size - 1)
            (self._rows + i * dim).store(run.query(index))
            start, end = run.seen(index)
            (panel.first_seen + i).store((start - oldest).as_float())
            (panel.last_seen + i).store((end - oldest - 1).as_float())
            # A sink is a first score, whose value is zero. Else the highest is finite, as inf - inf is NaN.
            (panel.highest + i).store(run.sink(index) if run.sink else code.full(-1e30))
        pack(code, self._rows, dim, panel.queries, dim)
        for row in code.range(0, dim):
            (panel.weighted + row * COLUMNS).store(code.full(0.0, COLUMNS))
        panel.mass.store(code.full(1.0 if run.sink else 0.0, COLUMNS))

    def _score(self, panel: _Panel, keys: Pointer, count: Value) -> None:
        code, dim = self._code, self._dim
        for key in code.range(0, count, ROWS):
            zeros = [code.full(0.0, COLUMNS)] * ROWS
            totals = multiply(code, zeros, keys + key * dim, dim, panel.queries, dim, run=QUAD)
            for row, total in enumerate(totals):
                (self._scores + (key + row) * COLUMNS).store(total)

    def _adjust(self, run: Run, at: Value, low: Value, high: Value) -> None:
        for key in self._code.range(low, high) if self._cap or run.biases else ():
            scores = self._scores + (key - low) * COLUMNS
            row = capped(scores.load(COLUMNS), self._cap)
            scores.store(row + run.biases(at, key) if run.biases else row)

    def _mask(self, panel: _Panel, start: Value, stop: Value, low: Value, oldest: Value) -> None:
        for key in self._code.range(start, stop):
            scores = self._scores + (key - low) * COLUMNS
            row = scores.load(COLUMNS)
            own = row.like((key - oldest).as_float())
            row = row.unless(own < panel.first_seen.load(COLUMNS), -math.inf)
            scores.store(row.unless(panel.last_seen.load(COLUMNS) < own, -math.inf))

    def _take_in(self, panel: _Panel, values: Pointer, count: Value) -> None:
        code, scores, before = self._code, self._scores, panel.highest.load(COLUMNS)
        highest = Variable(before)
        for key in code.range(0, count):
            highest.now = highest.now.at_least((scores + key * COLUMNS).load(COLUMNS))
        panel.highest.store(highest.now)
        fade = (before - highest.now).exp()
        mass = Variable(panel.mass.load(COLUMNS) * fade)
        for key in code.range(0, count):
            weights = ((scores + key * COLUMNS).load(COLUMNS) - highest.now).exp()
            (scores + key * COLUMNS).store(weights)
            mass.now += weights
        panel.mass.store(mass.now)
        for first, size in tiles(code, self._dim):
            sums = [panel.weighted + (first + row) * COLUMNS for row in range(size)]
            faded = [total.load(COLUMNS) * fade for total in sums]
            totals = multiply(code, faded, values + first, 1, scores, count, stride=self._dim)
            for target, total in zip(sums, totals, strict=True):
                target.store(total)


def capped(scores: Value, cap: float) -> Value:
    """Bounds scores through tanh, unless the cap is 0."""
    return (scores * (2 / cap)).sigmoid() * (2 * cap) - cap if cap else scores
