"""Random logits that take the sampler along each of its paths."""

import math

import torch
from torch import Tensor

from hotseat_kernels.checks.trials import Trial
from hotseat_kernels.interface.kernels import Kernels
from hotseat_kernels.interface.sampling import Draws


def sampling_trial(vocab: int, dtype: torch.dtype, device: torch.device) -> Trial:
    """Samples a few rows greedily, and then each in its own way. The last row has a NaN."""
    # The temperatures are high, so that a token which a cut keeps by mistake is likely to win.
    params = [
        (0.0, 0.0, vocab, 1.0),
        (1.0, 0.01, vocab, 1.0),
        (9.0, 0.0, min(3, vocab), 1.0),
        (2.0, 0.0, vocab, 0.3),
        # Half of the vocabulary makes a shortlist that takes several tiles.
        (9.0, 0.0, -(-vocab // 2), 0.001),
        (1.0, 0.0, vocab, 0.9),
    ]
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(len(params), vocab, generator=random)
    logits[:, 1::7], logits[-1, -1] = -math.inf, math.nan
    keys = torch.randint(-(2**63), 2**63 - 1, (len(params),), generator=random)
    draws = Draws(torch.tensor(params, dtype=torch.float64).to(device), keys.to(device), cut=True)
    logits = logits.to(device, dtype)

    def trial(kernels: Kernels) -> list[Tensor]:
        tokens, sound = torch.cat((kernels.sample(logits, None), kernels.sample(logits, draws)), dim=1)
        # Bit by bit, a token's neighbour is as wrong as any other.
        return [(tokens + 1).mul(sound).unsqueeze(1) >> torch.arange(32, device=device) & 1]

    return trial
