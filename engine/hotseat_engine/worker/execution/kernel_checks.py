"""A trial for each way in which a model launches a kernel. Running them compiles all that serving needs."""

from collections.abc import Iterator

import torch

from hotseat_engine.models.decoder import Decoder
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_kernels.checks.trials import Trial, Trials


def trials_of(decoder: Decoder, device: torch.device, max_model_len: int) -> Iterator[tuple[str, Trial]]:
    """Yields each distinct trial that the model's layers ask for, with its name.

    A trial's inputs are made only when it is reached, since all of them together could outgrow the grant.
    """
    seen = set()
    for name, make in decoder.checks(Trials(TORCH_DTYPES[decoder.spec.dtype], device), max_model_len):
        key = name, *(each.shape if isinstance(each, torch.Tensor) else each for each in make.args)
        if key not in seen:
            seen.add(key)
            yield name, make()
