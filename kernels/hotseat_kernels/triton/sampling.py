"""Sampling without a sort: two launches if all rows are greedy, three without a cut, and seven with one.

A cut by top-k or top-p keeps the tokens above a *threshold*, and the first few *spare* ones that equal it.
All but two kernels divide a row into *parts*, a program for each, so that one row fills a GPU too.

1. `_peaks` finds each part's best token, and the range of its logits.
2. `_tally` runs twice. It counts or weighs the tokens from each of 16 probes upward, which leaves the
   threshold between two probes. The second time it probes between those two.
3. `_collect` copies the few logits that are still in question into a shortlist.
4. `_cut` bisects the shortlist, with one program for each row.
5. `_weigh_runs` and `_pick` are the two rounds of the reference's race.

A kernel reads only what earlier launches wrote, and all sums have a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface.sampling import Draws, race_side
from hotseat_kernels.triton import tiles

_PROBES, _TALLIES = tl.constexpr(16), tl.constexpr(2)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _row() -> tl.tensor:
    return tl.program_id(0).to(tl.int64)


@triton.jit
def _own_part(logits: tl.tensor, VOCAB: tl.constexpr, PART: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's tokens and their logits."""
    tokens = tl.program_id(1) * PART + tl.arange(0, PART)
    return tokens, tl.load(logits + _row() * VOCAB + tokens, tokens < VOCAB, -_INFINITY).to(tl.float32)


@triton.jit
def _by_part(figures: tl.tensor, which: tl.constexpr, other: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Loads one figure of all parts of this row, from [figures, rows, parts]."""
    parts = tl.arange(0, triton.next_power_of_2(PARTS))
    return tl.load(figures + (which * tl.num_programs(0) + _row()) * PARTS + parts, parts < PARTS, other)


@triton.jit
def _note(figures: tl.tensor, which: tl.constexpr, figure: tl.tensor) -> None:
    """Stores a figure of this program's part, for `_by_part`."""
    row = which * tl.num_programs(0) + _row()
    tl.store(figures + row * tl.num_programs(1) + tl.program_id(1), figure.to(tl.float32))


@triton.jit
def _draw(
    settings: tl.tensor, peaks: tl.tensor, VOCAB: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns what `_weigh` needs, the row's top-k and top-p, whether it is random, and whether it is cut."""
    best, own = tl.max(_by_part(peaks, 0, -_INFINITY, PARTS), 0), settings + 4 * _row()
    temperature, top_k, top_p = tl.load(own).to(tl.float32), tl.load(own + 2), tl.load(own + 3)
    random = (temperature > 0) & (tl.abs(best) < _INFINITY)
    scale = best, 1 / tl.where(random, temperature, 1.0), tl.load(own + 1).to(tl.float32)
    return scale, top_k, top_p, random, random & ((top_k < VOCAB) | (top_p < 1))


@triton.jit
def _weigh(x: tl.tensor, scale: tl.tuple) -> tl.tensor:
    """Returns probabilities relative to the best token's, with zero for those that min-p drops."""
    best, coldness, min_p = scale
    weights = tl.exp((x - best) * coldness)
    return tl.where(weights < min_p, 0.0, weights)


@triton.jit
def _peaks(logits: tl.tensor, peaks: tl.tensor, VOCAB: tl.constexpr, PART: tl.constexpr) -> None:
    tokens, x = _own_part(logits, VOCAB, PART)
    # A maximum would skip NaN, which has to spoil its row as an overflow does.
    x = tl.where(x <= _INFINITY, x, _INFINITY)
    best = tl.max(x, 0)
    _note(peaks, 0, best)
    _note(peaks, 1, tl.min(tl.where(x == best, tokens, VOCAB), 0))
    _note(peaks, 2, tl.min(tl.where(x > -_INFINITY, x, _INFINITY), 0))


@triton.jit
def _table(tallies: tl.tensor, turn: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Points to this row's table of a turn, which has a line for each part, and then a line of the probes."""
    return tallies + (_row() * _TALLIES + turn) * (PARTS + 1) * _PROBES


@triton.jit
def _narrowed(
    tallies: tl.tensor,
    turn: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the two probes of a turn that enclose the row's first threshold, and the goal of that cut."""
    parts, steps = tl.arange(0, triton.next_power_of_2(PARTS)), tl.arange(0, _PROBES)
    # The very first probe is the lowest logit, so its tally is the whole row's.
    total = tl.sum(tl.load(_table(tallies, 0, PARTS) + parts * _PROBES, parts < PARTS, 0.0), 0)
    goal = tl.where(top_k < VOCAB, top_k, top_p * total.to(tl.float64))
    table = _table(tallies, turn, PARTS)
    reached = tl.sum(tl.load(table + parts[:, None] * _PROBES + steps, parts[:, None] < PARTS, 0.0), 0)
    step = tl.max(tl.where(reached.to(tl.float64) >= goal, steps, 0), 0)
    probes = table + PARTS * _PROBES
    return tl.load(probes + step), tl.load(probes + tl.minimum(step + 1, _PROBES - 1)), goal


@triton.jit(do_not_specialize=["turn"])
def _tally(
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    turn: tl.int32,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    scale, top_k, top_p, _random, cut = _draw(settings, peaks, VOCAB, PARTS)
    if cut:
        if turn == 0:
            low, high = tl.min(_by_part(peaks, 2, _INFINITY, PARTS), 0), scale[0]
        else:
            low, high, _goal = _narrowed(tallies, turn - 1, top_k, top_p, VOCAB, PARTS)
        steps = tl.arange(0, _PROBES)
        stride = tl.maximum(high / (_PROBES - 1) - low / (_PROBES - 1), 0.0)
        probes = tl.where(steps == _PROBES - 1, high, tl.minimum(low + steps * stride, high))
        _tokens, x = _own_part(logits, VOCAB, PART)
        sizes = tl.where(top_k < VOCAB, 1.0, _weigh(x, scale))
        reached = tl.sum(tl.where(x[None, :] >= probes[:, None], sizes[None, :], 0.0), 1)
        table = _table(tallies, turn, PARTS) + steps
        tl.store(table + tl.program_id(1) * _PROBES, reached)
        if tl.program_id(1) == 0:
            tl.store(table + PARTS * _PROBES, probes)


@triton.jit
def _collect(
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    shortlist: tl.tensor,
    collected: tl.tensor,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A part's shortlist begins where its logits do. It notes the length, and the tally of what is above."""
    scale, top_k, top_p, _random, cut = _draw(settings, peaks, VOCAB, PARTS)
    if cut:
        low, high, _goal = _narrowed(tallies, _TALLIES - 1, top_k, top_p, VOCAB, PARTS)
        # After top-k, top-p may cut anywhere above.
        high = tl.where((top_k < VOCAB) & (top_p < 1), scale[0], high)
        _tokens, x = _own_part(logits, VOCAB, PART)
        listed = (x >= low) & (x <= high)
        places = tl.program_id(1) * PART + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(shortlist + _row() * VOCAB + places, x.to(shortlist.dtype.element_ty), listed)
        _note(collected, 0, tl.sum(listed.to(tl.int32), 0))
        _note(
            collected, 1, tl.sum(tl.where(x > high, tl.where(top_k < VOCAB, 1.0, _weigh(x, scale)), 0.0), 0)
        )


@triton.jit
def _listed(lists: tl.tensor, lengths: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Loads a stretch of every part's shortlist."""
    places = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(lists[:, None] + places, places < lengths[:, None], -_INFINITY).to(tl.float32)


@triton.jit
def _bisect(
    lists: tl.tensor,
    lengths: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    goal: tl.tensor,
    scale: tl.tuple,
    COUNTING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Finds the highest threshold at which the shortlist's count or weight reaches the goal, or else `low`.

    Returns it, the count and the weight of the tokens above it, and the count of those that equal it.
    """
    longest = tl.max(lengths, 0)
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle < high), middle, high)
        # Each bound moves on to a logit that exists, so a few distinct logits take only a few turns.
        reached, over, under = 0.0, high, low
        for first in range(0, longest, WIDTH):
            x = _listed(lists, lengths, first, WIDTH)
            reached += tl.sum(tl.where(x >= middle, 1.0 if COUNTING else _weigh(x, scale), 0.0))
            over = tl.minimum(over, tl.min(tl.where(x >= middle, x, high)))
            under = tl.maximum(under, tl.max(tl.where(x < middle, x, low)))
        enough = tl.cast(reached, tl.float64) >= goal
        low, high = tl.where(enough, over, low), tl.where(enough, high, under)
    count, weight, ties = 0.0, 0.0, 0.0
    for first in range(0, longest, WIDTH):
        x = _listed(lists, lengths, first, WIDTH)
        count += tl.sum(tl.where(x > low, 1.0, 0.0))
        weight += tl.sum(tl.where(x > low, _weigh(x, scale), 0.0))
        ties += tl.sum(tl.where(x == low, 1.0, 0.0))
    return low, tl.cast(count, tl.float64), tl.cast(weight, tl.float64), tl.cast(ties, tl.float64)


@triton.jit
def _cut(
    settings: tl.tensor,
    peaks: tl.tensor,
    tallies: tl.tensor,
    shortlist: tl.tensor,
    collected: tl.tensor,
    cuts: tl.tensor,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    scale, top_k, top_p, _random, cut = _draw(settings, peaks, VOCAB, PARTS)
    if cut:
        lists = shortlist + _row() * VOCAB + tl.arange(0, triton.next_power_of_2(PARTS)) * PART
        lengths = _by_part(collected, 0, 0.0, PARTS).to(tl.int32)
        low, high, goal = _narrowed(tallies, _TALLIES - 1, top_k, top_p, VOCAB, PARTS)
        goal -= tl.sum(_by_part(collected, 1, 0.0, PARTS), 0).to(tl.float64)
        spare = top_k
        if top_k < VOCAB:
            low, count, weight, ties = _bisect(lists, lengths, low, high, goal, scale, True, WIDTH)
            spare = tl.minimum(goal - count, ties)
            goal, high = top_p * (weight + spare * _weigh(low, scale).to(tl.float64)), scale[0]
        if top_p < 1:
            threshold, count, weight, ties = _bisect(lists, lengths, low, high, goal, scale, False, WIDTH)
            needed = tl.ceil((goal - weight) / tl.maximum(_weigh(threshold, scale), 1e-30).to(tl.float64))
            # A token that equals both thresholds has to be spared by both cuts.
            spare = tl.minimum(tl.maximum(needed, 1.0), tl.where(threshold == low, spare, ties))
            low = threshold
        tl.store(cuts + 2 * _row(), low)
        tl.store(cuts + 2 * _row() + 1, spare.to(tl.float32))


@triton.jit
def _cut_of(cuts: tl.tensor, cut: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row's threshold, and its number of spare tokens."""
    return tl.load(cuts + 2 * _row(), cut, -_INFINITY), tl.load(cuts + 2 * _row() + 1, cut, 0.0)


@triton.jit
def _weigh_runs(
    logits: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    runs: tl.tensor,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    SIDE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Notes each run's weight above the threshold, and how many of its tokens equal that."""
    scale, _top_k, _top_p, random, cut = _draw(settings, peaks, VOCAB, PARTS)
    if random:
        threshold, _spare = _cut_of(cuts, cut)
        own, members = (
            tl.program_id(1) * RUNS + tl.arange(0, RUNS),
            tl.arange(0, triton.next_power_of_2(SIDE)),
        )
        tokens = own[:, None] * SIDE + members[None, :]
        real = (members[None, :] < SIDE) & (tokens < VOCAB)
        x = tl.load(logits + _row() * VOCAB + tokens, real, -_INFINITY).to(tl.float32)
        at = runs + 2 * _row() * SIDE + own
        tl.store(at, tl.sum(tl.where(x > threshold, _weigh(x, scale), 0.0), 1), own < SIDE)
        tl.store(at + SIDE, tl.sum(tl.where(x == threshold, 1.0, 0.0), 1), own < SIDE)


@triton.jit
def _winner(weights: tl.tensor, key: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Races the weights, with those numbers of SplitMix64's sequence for the key, counted from 0."""
    x = key.to(tl.uint64, bitcast=True) + (numbers + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return tl.argmax(weights.to(tl.float64) / -tl.log(uniform), 0)


@triton.jit
def _pick(
    logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    peaks: tl.tensor,
    cuts: tl.tensor,
    runs: tl.tensor,
    picks: tl.tensor,
    VOCAB: tl.constexpr,
    PARTS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    tops = _by_part(peaks, 0, -_INFINITY, PARTS)
    best = tl.max(tops, 0)
    token = tl.min(tl.where(tops == best, _by_part(peaks, 1, VOCAB, PARTS), VOCAB), 0).to(tl.int32)
    if settings is not None:
        scale, _top_k, _top_p, random, cut = _draw(settings, peaks, VOCAB, PARTS)
        if random:
            threshold, spare = _cut_of(cuts, cut)
            key, places = tl.load(keys + _row()), tl.arange(0, triton.next_power_of_2(SIDE))
            at, real = runs + 2 * _row() * SIDE + places, places < SIDE
            ties = tl.load(at + SIDE, real, 0.0)
            spared = tl.minimum(tl.maximum(spare - (tl.cumsum(ties, 0) - ties), 0.0), ties)
            run = _winner(tl.load(at, real, 0.0) + spared * _weigh(threshold, scale), key, places)

            tokens = run * SIDE + places
            x = tl.load(logits + _row() * VOCAB + tokens, real & (tokens < VOCAB), -_INFINITY).to(tl.float32)
            ranks = tl.cumsum(tl.where(x == threshold, 1.0, 0.0), 0)
            kept = (x > threshold) | (
                (x == threshold) & (ranks <= tl.sum(tl.where(places == run, spared, 0.0), 0))
            )
            token = run * SIDE + _winner(tl.where(kept, _weigh(x, scale), 0.0), key, SIDE + places)
    tl.store(picks + _row(), token.to(tl.int64))
    tl.store(picks + tl.num_programs(0) + _row(), (tl.abs(best) < _INFINITY).to(tl.int64))


def sample(logits: Tensor, draws: Draws | None) -> Tensor:
    (rows, vocab), tile = logits.shape, tiles.sampling()
    part, side = min(triton.next_power_of_2(vocab), tile.columns), race_side(vocab)
    parts = triton.cdiv(vocab, part)

    def scratch(*shape: int) -> Tensor:
        return logits.new_empty(shape, dtype=torch.float32)

    peaks, picks = scratch(3, rows, parts), logits.new_empty(2, rows, dtype=torch.int64)
    _peaks[rows, parts](logits, peaks, vocab, part, num_warps=tile.warps)
    if draws is None:
        _pick[(rows,)](None, None, None, peaks, None, None, picks, vocab, parts, side)
        return picks
    settings, cuts, runs = draws.params, scratch(rows, 2), scratch(rows, 2, side)
    if draws.cut:
        sizes, tallies = (vocab, part, parts), scratch(rows, _TALLIES.value, parts + 1, _PROBES.value)
        shortlist, collected = torch.empty_like(logits), scratch(2, rows, parts)
        for turn in range(_TALLIES.value):
            _tally[rows, parts](logits, settings, peaks, tallies, turn, *sizes, num_warps=tile.warps)
        _collect[rows, parts](
            logits, settings, peaks, tallies, shortlist, collected, *sizes, num_warps=tile.warps
        )
        width = max(part // triton.next_power_of_2(parts), 1)
        # Left to itself, ptxas spills a little to fit in more programs, of which there are few.
        _cut[(rows,)](
            settings, peaks, tallies, shortlist, collected, cuts, *sizes, width,
            num_warps=tile.warps, maxnreg=128,
        )  # fmt: skip
    together = max(part // triton.next_power_of_2(side), 1)
    _weigh_runs[rows, triton.cdiv(side, together)](
        logits, settings, peaks, cuts, runs, vocab, parts, side, together, num_warps=tile.warps
    )
    _pick[(rows,)](logits, settings, draws.keys, peaks, cuts, runs, picks, vocab, parts, side)
    return picks
