"""From a step's logits to its `StepOutput`: bias, penalties and masks, then the sampler, then logprobs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.ipc.messages import Logprobs, SamplingParams
from hotseat_engine.memory.transfers import upload
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.scheduler.batch import ScheduledChunk, StepOutput
from hotseat_engine.worker.sampling.logits_processor import LogitsProcessor
from hotseat_engine.worker.sampling.sampler import SampledTokens, draw, rows_together, sample

# JSON has no infinity, and this is what OpenAI sends in its place.
_LEAST_LOGPROB = -9999.0


@dataclass(slots=True)
class PendingStep:
    """A step that has been launched, and whose tokens may still be on their way from the device."""

    # A token for each chunk that samples. It is None if no chunk does.
    sampled: SampledTokens | None
    # By row, the tokens of chunks with a logits processor. They take the place of those in `sampled`.
    processed: dict[int, int | None] = field(default_factory=dict)
    scores: dict[int, Logprobs] = field(default_factory=dict)
    prompt_scores: dict[int, list[Logprobs]] = field(default_factory=dict)
    # All of the step's logits. They are large, so they are kept only if there are drafts to verify.
    logits: Tensor | None = None

    def arrived(self) -> bool:
        """Whether `finish` would return without waiting."""
        return self.sampled is None or self.sampled.arrived()

    def to_feed(self, chunks: int) -> SampledTokens | None:
        """Returns the tokens for the next step to be fed, if the device has one for each of the `chunks`."""
        complete = self.sampled is not None and len(self.sampled) == chunks and not self.processed
        return self.sampled if complete else None

    def finish(self) -> StepOutput:
        """Waits for the device."""
        tokens = [] if self.sampled is None else self.sampled.read()
        for row, token in self.processed.items():
            tokens[row] = token
        return StepOutput(tokens, self.scores, self.prompt_scores)


def sample_step(
    logits: Tensor,
    chunks: list[ScheduledChunk],
    processors: Sequence[LogitsProcessor | None],
    prompt_scores: dict[int, list[Logprobs]],
) -> PendingStep:
    """Samples one token for each chunk that wants one: the token at the position of its first draft, if any.

    `logits` has a row for each such chunk, followed by a row for each of that chunk's drafts.
    """
    sampling = [chunk for chunk in chunks if chunk.sampling]
    if not sampling:
        return PendingStep(None, prompt_scores=prompt_scores)
    has_drafts = len(logits) > len(sampling)
    if not processors and not has_drafts:
        # Most steps come this way, and need only the sampler.
        return PendingStep(draw(logits, *_params_and_positions(sampling)), prompt_scores=prompt_scores)
    processors = [processor for chunk, processor in zip(chunks, processors, strict=False) if chunk.sampling]
    first_rows = logits[upload(first_row_of(sampling), logits.device)] if has_drafts else logits
    first = sample_rows(first_rows, sampling, processors)
    kept = logits if has_drafts else None
    return PendingStep(first.sampled, first.processed, first.scores, prompt_scores, kept)


def first_row_of(sampling: list[ScheduledChunk]) -> list[int]:
    """Returns where the rows of each chunk that samples begin in its step's logits."""
    return list(accumulate((chunk.drafts + 1 for chunk in sampling), initial=0))[:-1]


@torch.inference_mode()
def sample_rows(
    logits: Tensor, chunks: list[ScheduledChunk], processors: Sequence[LogitsProcessor | None]
) -> PendingStep:
    """Samples from each row for the chunk in the same place. Only a row with a processor makes it wait."""
    samplings, positions = _params_and_positions(chunks)
    with_processor = [(row, processor) for row, processor in enumerate(processors) if processor]
    plain = list(samplings)
    for row, _ in with_processor:
        # This row is sampled again below, so here it takes the cheapest path.
        plain[row] = SamplingParams()
    # These are not read yet, so that grammars work out their masks while the device runs the step.
    sampled = draw(logits, plain, positions)
    processed: dict[int, int | None] = {}
    scores: dict[int, Logprobs] = {}
    while with_processor:
        together = rows_together(logits.shape[1], logits)
        rows, group = zip(*with_processor[:together], strict=True)
        del with_processor[:together]
        raw = logits[upload(rows, logits.device)]
        adjusted = _apply_processors(raw.to(torch.float32, copy=True), group)
        tokens = sample(adjusted, [samplings[row] for row in rows], [positions[row] for row in rows])
        wanted = [processor.logits_params.logprobs for processor in group]
        scored = _scores(raw, [token or 0 for token in tokens], wanted)
        for row, processor, token, score in zip(rows, group, tokens, scored, strict=True):
            processed[row] = None if processor.error else token
            if score:
                scores[processor.request_id] = score
    return PendingStep(sampled, processed, scores)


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
            if processor:
                scored = _scores(logits, targets, [processor.logits_params.logprobs] * len(targets))
                scores.setdefault(processor.request_id, []).extend(filter(None, scored))
            done += len(targets)
    return scores


def _params_and_positions(chunks: list[ScheduledChunk]) -> tuple[list[SamplingParams], list[int]]:
    """Returns how each chunk's token is to be sampled, and that token's position."""
    samplings = [chunk.sampling or SamplingParams() for chunk in chunks]
    return samplings, [chunk.start + len(chunk.tokens) - chunk.drafts for chunk in chunks]


def _apply_processors(scores: Tensor, processors: tuple[LogitsProcessor, ...]) -> Tensor:
    """Applies, in vLLM's order, the bias and the repetition, frequency and presence penalties. Then masks."""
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


def _scores(logits: Tensor, tokens: Sequence[int], counts: list[int | None]) -> list[Logprobs | None]:
    """Returns logprobs from the raw logits, as vLLM does. A row whose count is None gets no score."""
    if all(count is None for count in counts):
        return [None] * len(tokens)
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32).nan_to_num_(_LEAST_LOGPROB, 0.0, _LEAST_LOGPROB)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    best = logprobs.topk(min(max(count or 0 for count in counts), logits.shape[1]), dim=1)
    rows = zip(counts, own, best.indices.tolist(), best.values.tolist(), strict=True)
    return [
        None if count is None else Logprobs(logprob, list(zip(ids, values, strict=True))[:count])
        for count, logprob, ids, values in rows
    ]
