"""Samples a token from each row of logits, as a function of the row's key.

It uses a Gumbel race, which rounding in the logits almost never changes; an inverted cumulative sum
would move with every token's error. The race has two rounds, among runs of the vocabulary and then within
the winning run, so that it needs only twice the square root of the vocabulary in noise.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hotseat_kernels.interface import Draws, race_side

# The CPU ranks rows as short as this together, since a row's own calls of NumPy would take longer.
_SHORT_ROW = 1024
# A score's bucket is its exponent and the first 6 bits of its fraction.
_BUCKET_SHIFT = 17


def sample(logits: Tensor, draws: Draws | None) -> Tensor:
    best, tokens = logits.max(dim=1)
    sound = best.isfinite()
    if draws is not None and len(rows := (sound & (draws.params[:, 0] > 0)).nonzero()[:, 0]):
        own = logits if len(rows) == len(logits) else logits[rows]
        temperature, min_p, top_k, top_p = draws.params[rows].T.unsqueeze(2)
        scores = own.to(torch.float32, copy=True).sub_(best[rows].unsqueeze(1))
        weights = scores.div_(temperature.float()).exp_()
        if min_p.any():
            weights.masked_fill_(weights < min_p.float(), 0.0)
        if draws.cut:
            cut = _cut_by_buckets if own.is_cpu and own.shape[1] > _SHORT_ROW else _cut_by_rank
            cut(own, weights, top_k.long(), top_p)
        tokens[rows] = _race(weights, draws.keys[rows])
    return torch.stack((tokens, sound.long()))


def _cut_by_rank(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Zeroes the weights of the tokens that top-k and then top-p cut. This is their definition."""
    order = logits.argsort(dim=1, descending=True, stable=True)
    mass = weights.gather(1, order).cumsum(dim=1, dtype=torch.float64)
    needed = 1 + torch.searchsorted(mass, top_p * mass.gather(1, top_k - 1))
    dropped = torch.arange(logits.shape[1], device=logits.device) >= needed.where(top_p < 1, top_k)
    weights.masked_fill_(dropped.scatter(1, order, dropped), 0.0)


def _cut_by_buckets(logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """As `_cut_by_rank`, on the CPU. It ranks only the tokens of the bucket in which a cut falls."""
    cuts = zip(top_k.flatten().tolist(), top_p.flatten().tolist(), strict=True)
    for row, own, (k, p) in zip(logits, weights.numpy(), cuts, strict=True):
        if k == len(row) and p >= 1:
            continue
        values = row.float().numpy()
        # The bits of floats without a sign are in the order of their values.
        with np.errstate(over="ignore"):
            buckets = (np.abs(values - values.max()).view(np.int32) >> _BUCKET_SHIFT).astype(np.intp)
        if k < len(row):
            last, members, before = _bucket_at(k, np.bincount(buckets).cumsum(), buckets, values)
            own *= buckets <= last
            own[members[k - int(before) :]] = 0.0
        if p < 1:
            mass = np.bincount(buckets, own).cumsum()
            last, members, before = _bucket_at(goal := p * mass[-1], mass, buckets, values)
            needed = 1 + np.searchsorted(own[members].cumsum(dtype=np.float64), goal - before)
            own *= buckets <= last
            own[members[needed:]] = 0.0


def _bucket_at(
    goal: float, totals: np.ndarray, buckets: np.ndarray, values: np.ndarray
) -> tuple[int, np.ndarray, float]:
    """Returns the bucket in which the totals reach the goal, its tokens by rank, and the total before it."""
    last = int(np.searchsorted(totals, goal))
    members = np.flatnonzero(buckets == last)
    return last, members[np.argsort(-values[members], kind="stable")], totals[last - 1] if last else 0


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = weights.shape
    side = race_side(vocab)
    runs = pad(weights, (0, side * side - vocab)).view(rows, side, side)
    among, within = exponentials(keys, 2 * side).chunk(2, dim=1)
    run = (runs.sum(dim=2) / among).argmax(dim=1)
    members = runs[torch.arange(rows, device=weights.device), run]
    return (members / within).argmax(dim=1).add_(run, alpha=side)


def exponentials(keys: Tensor, count: int) -> Tensor:
    """Returns [keys, count] unit exponentials. SplitMix64 uses integers, so every device gives the same."""

    def signed(constant: int) -> int:
        return constant - 2**64

    def shifted(x: Tensor, bits: int) -> Tensor:
        return (x >> bits) & ((1 << (64 - bits)) - 1)

    x = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * signed(0x9E3779B97F4A7C15)
    x = (x ^ shifted(x, 30)) * signed(0xBF58476D1CE4E5B9)
    x = (x ^ shifted(x, 27)) * signed(0x94D049BB133111EB)
    x = x ^ shifted(x, 31)
    return -torch.log((shifted(x, 12).double() + 0.5) / 2**52)
