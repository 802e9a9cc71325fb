"""A pooling model's scheduler: chooses the texts of each step, and packs them end to end."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Container, Iterable
from dataclasses import dataclass
from operator import attrgetter

import msgspec
import numpy as np

from hotseat_engine.ipc.messages import TOKEN_BYTES, Pool, Pooled
from hotseat_engine.scheduler.fair_queue import FairQueue, Share


class TextBatch(msgspec.Struct, frozen=True):
    """The texts of one step. The fields are those of `Texts`, but that each text has its own `unpooled`."""

    tokens: bytes
    lengths: list[int]
    types: bytes
    unpooled: list[int]


class Job:
    """One request's texts, and how far the worker is with them."""

    def __init__(self, request: Pool, attention_span: float) -> None:
        self.request = request
        self.lengths = lengths = np.frombuffer(request.texts.lengths, np.int32)
        # The tokens and the work before each text, and after the last. A step's share is then two searches.
        self.tokens_before = np.concatenate(([0], lengths.cumsum()))
        self.work_before = np.concatenate(([0], (lengths * (1 + lengths / attention_span)).cumsum()))
        # The first text that has no result, and the work from there on.
        self.next, self.work_left = 0, 0.0
        self.advance_to(request.first)
        # When its first step began.
        self.began = 0.0

    @property
    def isolated(self) -> bool:
        return self.next < self.request.isolate_until

    def advance_to(self, text: int) -> None:
        self.next, self.work_left = text, float(self.work_before[-1] - self.work_before[text])

    def tokens_until(self, end: int) -> int:
        return int(self.tokens_before[end] - self.tokens_before[self.next])

    def work_until(self, end: int) -> float:
        return float(self.work_before[end] - self.work_before[self.next])

    def end_within(self, texts: int, tokens: int, work: float) -> int:
        """Where its next texts end, if as many are taken as these limits allow."""
        by_tokens = self.tokens_before.searchsorted(self.tokens_before[self.next] + tokens, "right")
        by_work = self.work_before.searchsorted(self.work_before[self.next] + work, "right")
        return max(min(self.next + texts, int(by_tokens) - 1, int(by_work) - 1), self.next)


@dataclass(frozen=True)
class TextStep:
    """A step that has been scheduled, and has not been recorded yet."""

    # Its jobs, each with the index at which its texts in this step end.
    ends: dict[Job, int]
    # It runs these of the model's layers. That is all of them, unless it has one text that is cut.
    layers: range
    tokens: int
    work: float

    def pack(self) -> TextBatch:
        tokens, types, lengths, unpooled = [], [], [], []
        for job, end in self.ends.items():
            texts, start, stop = job.request.texts, job.tokens_before[job.next], job.tokens_before[end]
            tokens.append(texts.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES])
            types.append(texts.types[start:stop] or bytes(int(stop - start)))
            lengths += job.lengths[job.next : end].tolist()
            unpooled += [texts.unpooled] * (end - job.next)
        return TextBatch(b"".join(tokens), lengths, b"".join(types), unpooled)


class TextQueue:
    """Owns the requests of a pooling model. The loop calls `schedule`, runs that step, and calls `record`.

    Each step is for the key whose turn it is in the fair queue, and for its requests of the best priority.
    Among those, steps go by turns to the oldest request and to the one with the least work left. So a query
    passes a bulk job, and no stream of queries can starve that job.

    A text cannot be split, since there is no KV in which to keep its first part. One that is too long for a
    step is *cut* instead: it runs a few layers at a time.
    """

    def __init__(self, *, layers: int, max_texts: int, attention_span: float) -> None:
        """A text of `attention_span` tokens takes as much arithmetic in attention as in its products."""
        self._layers = layers
        self._max_texts = max_texts
        self._attention_span = attention_span
        # The jobs by their request's id, oldest first.
        self._jobs: dict[int, Job] = {}
        # A job waits there until its last text is done.
        self.order: FairQueue[Job] = FairQueue()
        # The job whose next text is cut, and how many layers that has passed. The model keeps only one.
        self._cut: Job | None = None
        self._passed = 0
        # The oldest jobs of their keys, which the last step of that key has passed.
        self._passed_over: set[Job] = set()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, request: Pool) -> None:
        job = self._jobs[request.request_id] = Job(request, self._attention_span)
        self.order.add(job, request.standing)

    def remove(self, request_id: int) -> None:
        if job := self._jobs.pop(request_id, None):
            self.order.remove(job)
            self._passed_over.discard(job)
        if job is self._cut:
            self._cut, self._passed = None, 0

    def schedule(self, max_tokens: int, max_work: float) -> TextStep:
        """Chooses the next step. There must be a request. The unit of work is one token of a short text."""
        share, *others = self.order.shares()
        jobs = _most_urgent(share)
        oldest = jobs[0]
        passing = oldest not in self._passed_over and min(jobs, key=attrgetter("work_left")) is not oldest
        if passing:
            self._passed_over.add(oldest)
            jobs.sort(key=attrgetter("work_left"))
        else:
            self._passed_over.discard(oldest)
        first = jobs[0]
        if first is self._cut or first.end_within(1, max_tokens, max_work) == first.next:
            return self._some_layers(self._cut or first, max_tokens, max_work)
        if first.isolated:
            return self._all_layers([first], 1, max_tokens, max_work, divisible=())
        # Other keys' requests fill the rest of the step, so that many small ones need few steps.
        guests = (job for other in others if other.deferred == share.deferred for job in _most_urgent(other))
        candidates = itertools.chain(jobs, guests)
        together = (job for job in candidates if job is not self._cut and not job.isolated)
        # Texts of a larger job would only delay the answers to those that pass it.
        divisible = () if passing else jobs
        return self._all_layers(together, self._max_texts, max_tokens, max_work, divisible=divisible)

    def record(self, step: TextStep, rows: bytes) -> list[Pooled]:
        """Takes a step's rows, which are empty unless it ran the last layer. Returns each request's share."""
        for job, end in step.ends.items():
            self.order.charge(job, job.tokens_until(end) * len(step.layers) / self._layers)
        if step.layers.stop < self._layers:
            (self._cut,), self._passed = step.ends, step.layers.stop
            return []
        self.rewind(step)
        row_bytes = len(rows) // sum(end - job.next for job, end in step.ends.items())
        results, start = [], 0
        for job, end in step.ends.items():
            count, request_id = end - job.next, job.request.request_id
            results.append(Pooled(request_id, count, rows[start : start + count * row_bytes], job.began))
            start += count * row_bytes
            job.advance_to(end)
            if end == len(job.lengths):
                self.remove(request_id)
        return results

    def rewind(self, step: TextStep) -> None:
        """Forgets the layers that this step's text had passed, since the step has used up their result."""
        if self._cut in step.ends:
            self._cut, self._passed = None, 0

    def _all_layers(
        self,
        jobs: Iterable[Job],
        max_texts: int,
        max_tokens: int,
        max_work: float,
        *,
        divisible: Container[Job],
    ) -> TextStep:
        """Fills a step from the jobs in order. Only the first, or a `divisible` one, is taken in part."""
        ends: dict[Job, int] = {}
        texts, tokens, work = 0, 0, 0.0
        for job in jobs:
            end = job.end_within(max_texts - texts, max_tokens - tokens, max_work - work)
            whole = end == len(job.lengths)
            if end > job.next and (whole or not ends or job in divisible):
                ends[job] = end
                texts += end - job.next
                tokens += job.tokens_until(end)
                work += job.work_until(end)
            if not whole:
                break
        return TextStep(ends, range(self._layers), tokens, work)

    def _some_layers(self, job: Job, max_tokens: int, max_work: float) -> TextStep:
        """A step of the job's next text alone, with as many layers as take the time of a full step."""
        tokens, work = job.tokens_until(job.next + 1), job.work_until(job.next + 1)
        count = max(math.floor(self._layers * min(max_tokens / tokens, max_work / work)), 1)
        layers = range(self._passed, min(self._passed + count, self._layers))
        return TextStep({job: job.next + 1}, layers, tokens, work * len(layers) / self._layers)


def _most_urgent(share: Share[Job]) -> list[Job]:
    """The share's jobs of its best priority, oldest first."""
    line, priority, _ = share.waiting[0][0]
    return [job for _, job in share.waiting[: bisect_left(share.waiting, ((line, priority + 1),))]]
