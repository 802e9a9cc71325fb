"""Samples tokens from logits, as a function of each row's seed and position.

The arithmetic is the kernels' `sample`, which `hotseat_kernels/reference/sampling.py` defines.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.ipc.messages import SamplingParams
from hotseat_engine.memory.transfers import Download, upload
from hotseat_engine.models.footprint import SORT_SCRATCH, sampled_together
from hotseat_engine.worker.sampling.adjustments import adjusted
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.sampling import Draws
from hotseat_kernels.reference.kernels import REFERENCE

# Below the first temperature, sampling is greedy. Above the second, float32 would overflow.
_COLDEST, _HOTTEST = 1e-6, 1e30
# The bytes that a logit takes while processors change it, or while its logprob is computed.
COPIES_SCRATCH = 12


class SampledTokens:
    """A token for each row of some logits, on the device and on its way to the host."""

    def __init__(self, picks: Tensor) -> None:
        # Even a row that reads as None has a valid token here.
        self.tokens = picks[0]
        self._download = Download(picks)

    def arrived(self) -> bool:
        return self._download.arrived()

    def read(self) -> list[int | None]:
        """Waits for the tokens. A row gets None if its logits had a NaN, or no finite maximum."""
        tokens, sound = self._download.wait().tolist()
        return [token if is_sound else None for token, is_sound in zip(tokens, sound, strict=True)]

    def on_device(self, rows: list[int]) -> Tensor:
        """Returns the tokens of these ascending rows."""
        if len(rows) == len(self.tokens):
            return self.tokens
        return self.tokens.index_select(0, upload(rows, self.tokens.device))


def sample(
    logits: Tensor, samplings: list[SamplingParams], positions: list[int], kernels: Kernels = REFERENCE
) -> list[int | None]:
    return draw(logits, samplings, positions, kernels).read()


@torch.inference_mode()
def draw(
    logits: Tensor,
    samplings: list[SamplingParams],
    positions: list[int],
    kernels: Kernels = REFERENCE,
    processors: Sequence[LogitsProcessor | None] = (),
) -> SampledTokens:
    """Launches the sampling of each row. `processors` is empty, or has an entry for each row."""
    if not len(logits):
        return SampledTokens(logits.new_empty(2, 0, dtype=torch.int64))
    # Without processors, a kernel's scratch space is one copy of the logits and a little more.
    scratch = COPIES_SCRATCH if any(processors) else logits.itemsize * 3 // 2
    together = rows_together(
        logits.shape[1], logits, SORT_SCRATCH if kernels.sample is REFERENCE.sample else scratch
    )
    picks = []
    for first in range(0, len(logits), together):
        some = slice(first, first + together)
        own = adjusted(logits[some].contiguous(), processors[some])
        picks.append(kernels.sample(own, _draws(samplings[some], positions[some], own)))
    return SampledTokens(torch.cat(picks, dim=1) if len(picks) > 1 else picks[0])


def rows_together(vocabulary: int, like: Tensor, scratch: int = SORT_SCRATCH) -> int:
    """Returns how many rows to work on at once, if each logit takes `scratch` bytes.

    On a GPU, that is as many as the footprint has room for. A CPU takes few, which stay in its cache.
    """
    if like.is_cpu:
        return sampled_together(vocabulary, "cpu")
    return sampled_together(vocabulary, "cuda") * (SORT_SCRATCH // scratch)


def _draws(samplings: list[SamplingParams], positions: list[int], logits: Tensor) -> Draws | None:
    """Returns None if every row is greedy."""
    rows = [row for row, s in enumerate(samplings) if s.temperature >= _COLDEST and s.top_k != 1]
    if not rows:
        return None
    vocab = logits.shape[1]
    params, keys = [(0.0, 0.0, vocab, 1.0)] * len(samplings), [0] * len(samplings)
    for row in rows:
        s = samplings[row]
        params[row] = min(s.temperature, _HOTTEST), s.min_p, min(s.top_k or vocab, vocab), s.top_p
        keys[row] = _key(s.seed, positions[row])
    cut = any(top_k < vocab or top_p < 1 for _, _, top_k, top_p in params)
    return Draws(upload(params, logits.device, np.float64), upload(keys, logits.device), cut)


def _key(seed: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
