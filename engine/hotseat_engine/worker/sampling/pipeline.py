"""Picks a step's tokens as their guides have it: penalties, bias and masks, and then the sampler."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.ipc.messages import SamplingParams, Score
from hotseat_engine.memory.transfers import upload
from hotseat_engine.scheduler.batch import ScheduledChunk
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.sampler import SampledTokens, draw, rows_together, sample

# JSON has no infinity, and this is what OpenAI sends in its place.
_LEAST_LOGPROB = -9999.0


def plain_picks(logits: Tensor, chunks: list[ScheduledChunk]) -> SampledTokens:
    """For pieces that all sample, and have neither drafts nor guides. It does not wait for the device."""
    return draw(logits, *_wanted(chunks))


def first_picks(
    logits: Tensor, chunks: list[ScheduledChunk], processors: Sequence[LogitsProcessor | None] = ()
) -> list[int | None]:
    """From a whole step's logits, the token that each sampling piece has in the place of its first draft."""
    sampled = [index for index, chunk in enumerate(chunks) if chunk.sampling]
    if not sampled:
        return []
    if len(logits) > len(sampled):
        rows = list(accumulate((chunks[index].drafts + 1 for index in sampled[:-1]), initial=0))
        logits = logits[upload(rows, logits.device)]
    return pick(
        logits, [chunks[i] for i in sampled], [processors[i] if processors else None for i in sampled]
    )


@torch.inference_mode()
def pick(
    logits: Tensor, chunks: list[ScheduledChunk], processors: list[LogitsProcessor | None]
) -> list[int | None]:
    """`chunks` and `processors` go with the rows of `logits`. A guide that wants a score is given it."""
    samplings, positions = _wanted(chunks)
    plain = [
        SamplingParams() if processor else sampling
        for sampling, processor in zip(samplings, processors, strict=True)
    ]
    # Not read yet, so that the guides work out their masks while the device runs the step.
    picks, tokens = draw(logits, plain, positions), {}
    guided = [(row, processor) for row, processor in enumerate(processors) if processor]
    for first in range(0, len(guided), together := rows_together(logits.shape[1], logits)):
        rows, some = zip(*guided[first : first + together], strict=True)
        raw = logits[upload(rows, logits.device)]
        steered = _processed(raw.to(torch.float32, copy=True), some)
        picked = sample(steered, [samplings[row] for row in rows], [positions[row] for row in rows])
        wanted = [processor.logits_params.logprobs for processor in some]
        scored = _scores(raw, [token or 0 for token in picked], wanted)
        for row, processor, token, score in zip(rows, some, picked, scored, strict=True):
            tokens[row], processor.score = None if processor.error else token, score
    return [tokens.get(row, token) for row, token in enumerate(picks.read())]


def score_prompts(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    chunks: Iterable[tuple[ScheduledChunk, LogitsProcessor | None]],
) -> None:
    """`hidden` has a row for each target of these pieces. A few rows at a time become logits.

    A rank that has no guides only takes its part in the head.
    """
    done, together = 0, rows_together(vocabulary, hidden)
    for chunk, processor in chunks:
        for first in range(0, len(chunk.targets), together):
            targets, at = chunk.targets[first : first + together], chunk.start + first
            logits = head(hidden[done : done + len(targets)])
            if processor:
                scored = _scores(logits, targets, [processor.logits_params.logprobs] * len(targets))
                # By position, since a step may be repeated.
                processor.prompt_scores[at : at + len(targets)] = filter(None, scored)
            done += len(targets)


def _wanted(chunks: list[ScheduledChunk]) -> tuple[list[SamplingParams], list[int]]:
    """How each piece's token is to be picked, and its position."""
    samplings = [chunk.sampling or SamplingParams() for chunk in chunks]
    return samplings, [chunk.start + len(chunk.tokens) - chunk.drafts for chunk in chunks]


def _processed(scores: Tensor, processors: tuple[LogitsProcessor, ...]) -> Tensor:
    """In vLLM's order: the bias, and then the repetition, frequency and presence penalties."""
    device, vocabulary = scores.device, scores.shape[1]

    def tensor(values: Iterable[float], dtype: type) -> Tensor:
        return upload(np.fromiter(values, dtype), device, dtype)

    for row, processor in zip(scores, processors, strict=True):
        logits_params = processor.logits_params
        if logits_params.bias:
            row[tensor(logits_params.bias, np.int64)] += tensor(logits_params.bias.values(), np.float32)
        if (penalty := logits_params.repetition_penalty) != 1:
            seen = tensor(processor.seen, np.int64)
            values = row[seen]
            row[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if processor.counts and (logits_params.frequency_penalty or logits_params.presence_penalty):
            counts = tensor(processor.counts.values(), np.float32)
            row[tensor(processor.counts, np.int64)] -= (
                logits_params.frequency_penalty * counts + logits_params.presence_penalty
            )
        if (bits := processor.allowed(vocabulary)) is not None:
            forbidden = np.unpackbits(~bits, count=vocabulary, bitorder="little")
            row.masked_fill_(upload(forbidden, device, np.bool_), -math.inf)
    return scores


def _scores(logits: Tensor, tokens: Sequence[int], counts: list[int | None]) -> list[Score | None]:
    """Of the model's own distribution, before any steering, as in vLLM. A count of None wants no score."""
    if all(count is None for count in counts):
        return [None] * len(tokens)
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32).nan_to_num_(_LEAST_LOGPROB, 0.0, _LEAST_LOGPROB)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    best = logprobs.topk(min(max(count or 0 for count in counts), logits.shape[1]), dim=1)
    rows = zip(counts, own, best.indices.tolist(), best.values.tolist(), strict=True)
    return [
        None if count is None else Score(logprob, list(zip(ids, values, strict=True))[:count])
        for count, logprob, ids, values in rows
    ]
