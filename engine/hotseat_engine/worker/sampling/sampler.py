"""Samples tokens from logits, as a function of each row's seed and position.

It uses a Gumbel race, which rounding in the logits almost never changes; an inverted cumulative sum
would move with every token's error. The race has two rounds, among runs of the vocabulary and then within
the winning run, so that it needs only twice the square root of the vocabulary in noise.
"""

import hashlib
import math
import struct

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.memory.transfers import Download, upload
from hotseat_engine.models.footprint import sampled_together

# Below the first temperature, sampling is greedy. Above the second, float32 would overflow.
_COLDEST, _HOTTEST = 1e-6, 1e30
# Most cuts by top-k or top-p fall among this many best tokens, and need no sort of the whole vocabulary.
_SHORTLIST = 256


class SampledTokens:
    """A token for each row of some logits, on the device and on its way to the host."""

    def __init__(self, tokens: Tensor, best: Tensor) -> None:
        self._tokens = tokens
        # float32 holds any token exactly.
        self._download = Download(torch.stack((tokens.float(), best.float())))

    def __len__(self) -> int:
        return len(self._tokens)

    def arrived(self) -> bool:
        return self._download.arrived()

    def read(self) -> list[int | None]:
        """Waits for the tokens. A row gets None if its logits had a NaN, or no finite maximum."""
        tokens, best = self._download.wait().tolist()
        return [int(token) if math.isfinite(top) else None for token, top in zip(tokens, best, strict=True)]

    def on_device(self, rows: list[int]) -> Tensor:
        """Returns the tokens of these ascending rows. Even a row that reads as None has a valid token."""
        if len(rows) == len(self._tokens):
            return self._tokens
        return self._tokens.index_select(0, upload(rows, self._tokens.device))


def sample(logits: Tensor, samplings: list[SamplingParams], positions: list[int]) -> list[int | None]:
    return draw(logits, samplings, positions).read()


@torch.inference_mode()
def draw(logits: Tensor, samplings: list[SamplingParams], positions: list[int]) -> SampledTokens:
    """Launches the sampling of each row. It reads nothing back from a GPU, so it never waits for one."""
    best, tokens = logits.max(dim=1)
    rows = [row for row, s in enumerate(samplings) if s.temperature >= _COLDEST and s.top_k != 1]
    if not rows:
        return SampledTokens(tokens, best)
    vocab = logits.shape[1]
    index, keys = upload([rows, [_key(samplings[row].seed, positions[row]) for row in rows]], logits.device)
    noise = exponentials(keys, 2 * (math.isqrt(vocab - 1) + 1))
    for first in range(0, len(rows), together := rows_together(vocab, logits)):
        some = slice(first, first + together)
        own = index[some]
        tops = best.index_select(0, own).unsqueeze(1)
        weights = _weights(logits.index_select(0, own), tops, [samplings[row] for row in rows[some]])
        tokens.index_copy_(0, own, _race(weights, noise[some]))
    return SampledTokens(tokens, best)


def rows_together(vocabulary: int, like: Tensor) -> int:
    """Returns how many rows of logits the footprint has room to work on at once."""
    return sampled_together(vocabulary, "cpu" if like.is_cpu else "cuda")


def _weights(logits: Tensor, best: Tensor, samplings: list[SamplingParams]) -> Tensor:
    """Returns probabilities up to a factor, with zero for the tokens that min-p, top-k and then top-p cut."""
    vocab, device = logits.shape[1], logits.device
    top_ks = [min(s.top_k or vocab, vocab) for s in samplings]
    columns = [[min(s.temperature, _HOTTEST) for s in samplings], [s.min_p for s in samplings]]
    temperatures, min_p = upload(columns, device, np.float32).unsqueeze(2)

    def weigh(some: Tensor) -> Tensor:
        # A row with NaN is sampled like any other, and `SampledTokens.read` drops its token.
        scores = some.to(torch.float32, copy=True).sub_(best).nan_to_num_(0.0, 0.0, -math.inf)
        weights = scores.div_(temperatures).exp_()
        return weights.masked_fill_(weights < min_p, 0.0) if any(s.min_p for s in samplings) else weights

    weights = weigh(logits)
    # How many of each row's best tokens may be kept, if it is cut at all.
    reaches = [k if k < vocab or s.top_p < 1 else 0 for k, s in zip(top_ks, samplings, strict=True)]
    if not any(reaches):
        return weights
    top_k = upload(top_ks, device).unsqueeze(1)
    top_p = upload([s.top_p for s in samplings], device, np.float64).unsqueeze(1)
    by_p, total = top_p < 1, weights.sum(dim=1, keepdim=True)

    def cut(width: int) -> tuple[Tensor, Tensor]:
        """Returns the `width` best logits, and how many are kept. `width` or more means a cut beyond them."""
        ranked = _best(logits, width)
        mass = weigh(ranked).cumsum(dim=1, dtype=torch.float64)
        within_k = torch.where(top_k < width, mass.gather(1, top_k.clamp(max=width) - 1), total)
        needed = 1 + torch.searchsorted(mass, top_p * within_k)
        known = by_p & ((top_k < width) | (top_k == vocab))
        return ranked, torch.where(known, needed.minimum(top_k), top_k)

    # Only the CPU tries a shortlist. To see whether it was enough, the host would have to wait for a GPU.
    enough = min(max(reaches) + 1, vocab)
    width = min(_SHORTLIST, enough) if logits.is_cpu else enough
    ranked, kept = cut(width)
    if width < enough and ((kept >= width) & (by_p | (top_k < vocab))).any():
        ranked, kept = cut(width := enough)
    # Ties, which 16-bit logits are full of, go to the lower token, as in greedy sampling.
    worst = ranked.gather(1, kept.clamp(max=width) - 1).masked_fill_(kept == vocab, -math.inf)
    tied = logits == worst
    spare = kept - (ranked > worst).sum(dim=1, keepdim=True)
    dropped = (logits < worst) | (tied & (tied.cumsum(dim=1, dtype=torch.int32) > spare.int()))
    return weights.masked_fill_(dropped, 0.0)


def _best(logits: Tensor, count: int) -> Tensor:
    if count <= _SHORTLIST:
        return logits.topk(count, dim=1).values
    if logits.is_cpu:
        # NumPy's sort is vectorized, and carries no indices along.
        return torch.from_numpy(np.sort(logits.float().numpy())).flip(1)[:, :count].to(logits.dtype)
    return logits.sort(dim=1, descending=True).values[:, :count]


def _race(weights: Tensor, noise: Tensor) -> Tensor:
    (rows, vocab), side = weights.shape, noise.shape[1] // 2
    runs = pad(weights, (0, side * side - vocab)).view(rows, side, side)
    among, within = noise.chunk(2, dim=1)
    run = (runs.sum(dim=2) / among).argmax(dim=1)
    members = runs.gather(1, run.view(rows, 1, 1).expand(rows, 1, side)).squeeze(1)
    return (members / within).argmax(dim=1).add_(run, alpha=side)


def _key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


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
