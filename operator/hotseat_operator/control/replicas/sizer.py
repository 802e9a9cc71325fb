"""Learns a model's size from a job that the runtime runs. The result is kept in the model's status."""

import time
from collections.abc import Awaitable, Callable

import msgspec

from hotseat_engine.contract import ModelSize, Problem, Sizing
from hotseat_operator.api.model_deployment import ModelDeployment, SizingStatus
from hotseat_operator.control.replicas.placer import Placer
from hotseat_operator.control.runtime import Runtime, SizingRequest, SizingResult
from hotseat_operator.policy.lifecycle.inputs import sizing_inputs
from hotseat_operator.policy.lifecycle.sizing import retry_delay
from hotseat_operator.policy.lifecycle.status import SIZING

_RunJob = Callable[[ModelDeployment, SizingRequest], Awaitable[SizingResult | Problem | None]]


class Sizer:
    """One model's sizing, for one reconcile. It starts from the status, and yields the next one's part."""

    def __init__(self, model: ModelDeployment, runtime: Runtime, placer: Placer) -> None:
        """The model must be `without_stale_sizing`."""
        self._model = model
        self._runtime = runtime
        self._placer = placer
        self._inputs = sizing_inputs(model)
        # An upgrade has the model sized again, but must not move it to its branch's latest commit.
        self._earlier = model.status.sizing
        self._pinned = model.status.resolved_revision if self._earlier else None
        self._current = self._earlier if self._earlier and self._earlier.release == runtime.release else None

    @property
    def latest(self) -> SizingStatus | None:
        """The last sizing of the present spec, even if an earlier release made it."""
        return self._current or self._earlier

    @property
    def size(self) -> ModelSize | None:
        """The size that `latest` found."""
        return self.latest.size if self.latest else None

    @property
    def revision(self) -> str | None:
        return size.revision if (size := self._size) else self._pinned

    @property
    def task(self) -> str | None:
        return size.task if (size := self.size) else None

    async def find(self, run_job: _RunJob | None = None) -> ModelSize | Problem:
        """Returns the size, or why there is none yet. A failure stays in view while it is tried again.

        `run_job` takes the place of `Runtime.size`.
        """
        if self._size is None:
            last_job = self._current.pod if self._current else None
            request = SizingRequest(self._pinned, self._placer.nodes, last_job, self._is_due())
            answer = await (run_job or self._runtime.size)(self._model, request)
            if isinstance(answer, Problem):
                return answer
            if answer:
                self._current = self._status_after(answer)
        sizing = msgspec.convert(self._current.result, Sizing) if self._current else None
        return (sizing and (sizing.size or sizing.problem)) or SIZING

    @property
    def _size(self) -> ModelSize | None:
        return self._current.size if self._current else None

    def _is_due(self) -> bool:
        last = self._current
        return (
            last is None
            or last.generation != self._model.metadata.generation
            or (last.retry_at or 0) <= time.time()
        )

    def _status_after(self, result: SizingResult) -> SizingStatus:
        problem = result.sizing.problem
        failures = (self._current.failures if self._current else 0) + 1 if problem else 0
        return SizingStatus(
            inputs=self._inputs,
            release=self._runtime.release,
            generation=self._model.metadata.generation,
            pod=result.job,
            result=msgspec.to_builtins(result.sizing),
            failures=failures,
            retry_at=int(time.time()) + retry_delay(problem, failures) if problem else None,
            text_length=self._model.status.text_length,
            keeps_generating=self._model.status.keeps_generating or None,
        )
