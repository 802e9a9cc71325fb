"""A trial for each way in which a model launches a kernel. Running them compiles all that serving needs."""

from collections.abc import Hashable, Iterator

import torch

from hotseat_engine.models.spec import ModelSpec
from hotseat_engine.models.weights import TORCH_DTYPES
from hotseat_engine.worker.execution.device_model import Network
from hotseat_kernels.checks.sampling import sampling_trial
from hotseat_kernels.checks.trials import Trial, Trials
from hotseat_kernels.interface.linear import Quantized


def trials_of(network: Network, device: torch.device, max_model_len: int) -> Iterator[tuple[str, Trial]]:
    """Yields each distinct trial that the model's layers ask for, with its name.

    A trial's inputs are made only when it is reached, since all of them together could outgrow the grant.
    """
    seen = set()
    for name, make in network.checks(Trials(TORCH_DTYPES[network.spec.dtype], device), max_model_len):
        key = name, _without_numbers(make.args)
        if key not in seen:
            seen.add(key)
            yield name, make()


def sampling_trials(spec: ModelSpec, device: torch.device) -> Iterator[tuple[str, Trial]]:
    """The sampler gets logits in the model's type, and in float32 from logits processors."""
    if spec.task == "generate":
        for dtype in dict.fromkeys((TORCH_DTYPES[spec.dtype], torch.float32)):
            yield "sampling", sampling_trial(spec.vocab_size, dtype, device)


def _without_numbers(argument: Hashable) -> Hashable:
    """Keeps all that can choose a kernel, so that layers which differ only in their weights are equal."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype
    if isinstance(argument, Quantized):
        argument = tuple(vars(argument).values())
    return tuple(map(_without_numbers, argument)) if isinstance(argument, tuple) else argument
