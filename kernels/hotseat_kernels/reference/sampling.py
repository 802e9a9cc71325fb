"""Samples a token from each row of logits, as a function of the row's key.

It uses a Gumbel race, which rounding in the logits almost never changes; an inverted cumulative sum
would move with every token's error. The race has two rounds, among runs of the vocabulary and then within
the winning run, so that it needs only twice the square root of the vocabulary in noise.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hotseat_kernels.interface.sampling import Draws, race_side

# The CPU ranks rows as short as this together, since a row's own calls of NumPy would take longer.
_SHORT_ROW = 1024
# A logit's bucket is its distance from the best one, with no sign and with 6 bits of fraction.
_BUCKET_SHIFT, _BUCKET_MASK = 17, 2**14 - 1


def sample(logits: Tensor, draws: Draws | None) -> Tensor:
    # NumPy's search is vectorized, and torch's is not. Both take NaN for the maximum.
    tokens = (
        torch.from_numpy(logits.float().numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)
    )
    best = logits.gather(1, tokens.unsqueeze(1)).squeeze(1)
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
        values, left = row.float().numpy(), own
        if k < len(row):
            tokens = np.flatnonzero(_fewest(values, None, k))
            values, left = values[tokens], own[tokens]
        if p < 1:
            left *= _fewest(values, left, p)
        if k < len(row):
            own.fill(0.0)
            own[tokens] = left


def _fewest(values: np.ndarray, weights: np.ndarray | None, goal: float) -> np.ndarray:
    """Marks the best `goal` values. With `weights`, it marks the fewest that have that share of them."""
    # The bits of floats without a sign are in the order of their values.
    with np.errstate(over="ignore"):
        buckets = (values.max() - values).view(np.int32) >> _BUCKET_SHIFT & _BUCKET_MASK
    totals = np.bincount(buckets, weights).cumsum()
    goal *= 1 if weights is None else totals[-1]
    last = int(np.searchsorted(totals, goal))
    members = np.flatnonzero(buckets == last)
    members = members[np.argsort(-values[members], kind="stable")]
    sizes = np.ones(len(members)) if weights is None else weights[members]
    needed = 1 + np.searchsorted(sizes.cumsum(dtype=np.float64), goal - (totals[last - 1] if last else 0))
    marked: np.ndarray = buckets < last
    marked[members[:needed]] = True
    return marked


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
