"""Applies logits processors to logits. Each kind of change takes a few launches for all rows together."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.memory.transfers import upload
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor

# For each byte of a mask, whether its eight tokens are forbidden, as the eight bytes of one number.
_FORBIDDEN = np.unpackbits(~np.arange(256, dtype=np.uint8), bitorder="little").view(np.int64)

# A row, some of its tokens, and a number for each of them or one for all.
_Change = tuple[int, Collection[int], np.ndarray | float]


def adjusted(logits: Tensor, processors: Sequence[LogitsProcessor | None]) -> Tensor:
    """Applies, in vLLM's order, the bias and the repetition, frequency and presence penalties. Then masks.

    It returns a copy in float32, or `logits` if no processor changes anything.
    """
    biases: list[_Change] = []
    repetitions: list[_Change] = []
    penalties: list[_Change] = []
    masks: dict[int, np.ndarray] = {}
    for row, processor in enumerate(processors):
        if processor is None:
            continue
        params = processor.logits_params
        if params.bias:
            biases.append((row, params.bias, np.fromiter(params.bias.values(), np.float32)))
        if params.repetition_penalty != 1:
            repetitions.append((row, processor.seen, params.repetition_penalty))
        if processor.counts and (params.frequency_penalty or params.presence_penalty):
            counts = np.fromiter(processor.counts.values(), np.float32)
            penalties.append(
                (row, processor.counts, -params.frequency_penalty * counts - params.presence_penalty)
            )
        if (bits := processor.allowed(logits.shape[1])) is not None:
            masks[row] = bits
    if not (biases or repetitions or penalties or masks):
        return logits

    scores = logits.to(torch.float32, copy=True)
    flat = scores.view(-1)
    # No place comes twice in one sum, so the order of a GPU's atomic additions does not matter.
    if biases:
        flat.index_add_(0, *_places_and_numbers(biases, scores))
    if repetitions:
        places, factors = _places_and_numbers(repetitions, scores)
        values = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(values > 0, values / factors, values * factors))
    if penalties:
        flat.index_add_(0, *_places_and_numbers(penalties, scores))
    if masks:
        _mask(scores, masks)
    return scores


def _places_and_numbers(changes: list[_Change], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where the changes' tokens are among all of the scores, and the number for each."""
    places = [row * scores.shape[1] + np.fromiter(tokens, np.int64) for row, tokens, _ in changes]
    numbers = [np.broadcast_to(own, len(tokens)) for _, tokens, own in changes]
    device = scores.device
    return upload(np.concatenate(places), device), upload(np.concatenate(numbers), device, np.float32)


def _mask(scores: Tensor, masks: dict[int, np.ndarray]) -> None:
    """The masks reach the device as bits, and are unpacked there."""
    device = scores.device
    rows, bits = upload(list(masks), device), upload(np.concatenate(list(masks.values())), device, np.uint8)
    unpacked = upload(_FORBIDDEN, device).index_select(0, bits.int()).view(torch.bool)
    forbidden = unpacked.view(len(masks), -1)[:, : scores.shape[1]]
    scores.index_copy_(0, rows, scores.index_select(0, rows).masked_fill_(forbidden, -math.inf))
