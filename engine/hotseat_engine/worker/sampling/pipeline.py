"""From a step's logits to its `StepOutput`: bias, penalties and masks, then the sampler, then logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from hotseat_engine.ipc.messages import Logprobs, SamplingParams
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.logprobs import PendingLogprobs
from hotseat_engine.worker.sampling.sampler import COPIES_SCRATCH, SampledTokens, draw, rows_together
from hotseat_kernels.interface.kernels import Kernels


@dataclass(frozen=True, slots=True)
class PendingStep:
    """A step that has been launched, and whose tokens may still be on their way from the device."""

    # A token for each chunk that samples.
    sampled: SampledTokens
    # The rows whose grammars have failed. They get no token.
    failed: list[int]
    # The logprobs, a group of requests at a time, with the ids of those requests.
    logprobs: list[tuple[list[int], PendingLogprobs]]
    # The kernels that sampled, and that verify the drafts.
    kernels: Kernels
    prompt_scores: dict[int, list[Logprobs]] = field(default_factory=dict)
    # All of the step's logits. They are large, so they are kept only if there are drafts to verify.
    logits: Tensor | None = None

    def arrived(self) -> bool:
        """Whether `finish` would return without waiting."""
        return self.sampled.arrived() and all(group.arrived() for _, group in self.logprobs)

    def finish(self) -> StepOutput:
        """Waits for the device, even if no chunk samples."""
        tokens = self.sampled.read()
        for row in self.failed:
            tokens[row] = None
        scores = {
            request_id: score
            for requests, group in self.logprobs
            for request_id, score in zip(requests, group.read(), strict=True)
        }
        return StepOutput(tokens, scores, self.prompt_scores)


def sample_step(
    logits: Tensor,
    chunks: list[ScheduledChunk],
    processors: Sequence[LogitsProcessor | None],
    prompt_scores: dict[int, list[Logprobs]],
    kernels: Kernels,
) -> PendingStep:
    """Samples one token for each chunk that wants one: the token at the position of its first draft, if any.

    `logits` has a row for each such chunk, followed by a row for each of that chunk's drafts.
    """
    sampling = [chunk for chunk in chunks if chunk.sampling]
    processors = [processor for chunk, processor in zip(chunks, processors, strict=False) if chunk.sampling]
    has_drafts = len(logits) > len(sampling)
    first_rows = logits[upload(first_row_of(sampling), logits.device)] if has_drafts else logits
    first = sample_rows(first_rows, sampling, processors, kernels)
    return replace(first, prompt_scores=prompt_scores, logits=logits if has_drafts else None)


def first_row_of(sampling: list[ScheduledChunk]) -> list[int]:
    """Returns where the rows of each chunk that samples begin in its step's logits."""
    return list(accumulate((chunk.drafts + 1 for chunk in sampling), initial=0))[:-1]


@torch.inference_mode()
def sample_rows(
    logits: Tensor,
    chunks: list[ScheduledChunk],
    processors: Sequence[LogitsProcessor | None],
    kernels: Kernels,
) -> PendingStep:
    """Samples from each row for the chunk in the same place."""
    samplings = [chunk.sampling or SamplingParams() for chunk in chunks]
    positions = [chunk.start + len(chunk.tokens) - chunk.drafts for chunk in chunks]
    sampled = draw(logits, samplings, positions, kernels, processors)
    failed = [row for row, processor in enumerate(processors) if processor and processor.error]
    scored = [
        (row, processor.request_id, count)
        for row, processor in enumerate(processors)
        if processor and (count := processor.logits_params.logprobs) is not None
    ]
    logprobs, together = [], rows_together(logits.shape[1], logits, COPIES_SCRATCH)
    for first in range(0, len(scored), together):
        rows, requests, counts = map(list, zip(*scored[first : first + together], strict=True))
        own = upload(rows, logits.device)
        logprobs.append((requests, PendingLogprobs(logits[own], sampled.tokens[own], counts)))
    return PendingStep(sampled, failed, logprobs, kernels)


def score_prompts(
    hidden: Tensor,
    decoder: Decoder,
    chunks: list[ScheduledChunk],
    processors: Sequence[LogitsProcessor | None],
) -> dict[int, list[Logprobs]]:
    """Returns, by request, the scores of the chunks' `targets`. `hidden` has a row for each target.

    A whole prompt's logits would not fit in memory, so they are made a few rows at a time. Ranks other than
    0 have no processors, and only take their part in computing the logits.
    """
    scores: dict[int, list[Logprobs]] = {}
    done, together = 0, rows_together(decoder.spec.vocab_size, hidden)
    for chunk, processor in zip(chunks, processors or [None] * len(chunks), strict=True):
        for first in range(0, len(chunk.targets), together):
            targets = chunk.targets[first : first + together]
            logits = decoder.logits(
                hidden[done : done + len(targets)], adapters=[chunk.adapter] * len(targets)
            )
            if processor and (count := processor.logits_params.logprobs) is not None:
                scored = PendingLogprobs(logits, upload(targets, logits.device), [count] * len(targets))
                scores.setdefault(processor.request_id, []).extend(scored.read())
            done += len(targets)
    return scores
