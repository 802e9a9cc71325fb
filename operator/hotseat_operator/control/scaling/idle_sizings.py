"""Keeps the sizing of thousands of models at zero from filling the cluster with Pods."""

import itertools
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from hotseat_engine.contract import Problem
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.control.queue import WorkQueue
from hotseat_operator.control.runtime import Runtime, SizingRequest, SizingResult
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.lifecycle.status import SIZING_QUEUED

MOST_JOBS = 16
# A job that takes longer no longer holds the others up. A result is shared for as long, after which the
# model's branch or folder may have changed.
_SECONDS = 60.0


@dataclass(frozen=True)
class _Job:
    model: str
    uid: str | None
    until: float
    # Its result, or what holds it up.
    answer: SizingResult | Problem | None = None


class IdleSizings:
    """Owns the sizing jobs of models at zero, and the line of those that wait for one.

    Few jobs run at once, and models of one namespace that would get the same result share a job. A model that
    needs a replica now waits for nobody.
    """

    def __init__(
        self, runtime: Runtime, models: Mapping[str, ModelDeployment], model_queue: WorkQueue
    ) -> None:
        self._runtime = runtime
        self._models = models
        self._queue = model_queue
        # Both go by all that a result depends on.
        self._jobs: dict[Hashable, _Job] = {}
        self._waiting: dict[Hashable, set[str]] = {}

    async def size(self, model: ModelDeployment, request: SizingRequest) -> SizingResult | Problem | None:
        """See `Runtime.size`."""
        if not (model.is_at_zero and request.is_due):
            return await self._runtime.size(model, request)
        if isinstance(nodes := request.nodes(), Problem):
            return nodes
        inputs = (sizing_inputs(model), request.commit, model.status.keeps_generating, self._runtime.release)
        kind, now = (model.metadata.namespace, *inputs), time.monotonic()
        self._jobs = {each: job for each, job in self._jobs.items() if self._is_valid(job, now)}
        job = self._jobs.get(kind)
        if job and isinstance(job.answer, SizingResult):
            if job.answer.job != request.last_job:
                return job.answer
            # This is the very failure that the model is to try again.
            job = None
        if job.model != model.key if job else self._running() >= MOST_JOBS:
            self._waiting.setdefault(kind, set()).add(model.key)
            return job.answer if job else SIZING_QUEUED
        job = self._jobs[kind] = job or _Job(model.key, model.metadata.uid, now + _SECONDS)
        answer = await self._runtime.size(model, request)
        self._jobs[kind] = replace(job, answer=answer)
        if isinstance(answer, SizingResult):
            self._jobs[kind] = replace(job, answer=answer, until=time.monotonic() + _SECONDS)
            self._queue_waiting(kind)
        return answer

    def _is_valid(self, job: _Job, now: float) -> bool:
        """A model that is deleted and made again is sized afresh."""
        model = self._models.get(job.model)
        return now < job.until and model is not None and model.metadata.uid == job.uid and model.is_at_zero

    def _running(self) -> int:
        return sum(not isinstance(job.answer, SizingResult) for job in self._jobs.values())

    def _queue_waiting(self, finished: Hashable) -> None:
        """Queues the models that can have this result, and those that are next for a job."""
        unstarted = (kind for kind in self._waiting if kind not in self._jobs)
        for kind in [finished, *itertools.islice(unstarted, max(MOST_JOBS - self._running(), 0))]:
            for key in self._waiting.pop(kind, ()):
                self._queue.add(key)
