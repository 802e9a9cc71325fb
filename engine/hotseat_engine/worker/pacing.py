"""Sizes steps in time. A step cannot be interrupted, so its length is how late a pause begins."""

import math

from hotseat_engine.ipc.messages import Pace
from hotseat_engine.ipc.worker_setup import WorkerSetup

# Until a prompt has been timed, a limited step takes on this much work.
_FIRST_WORK = 64.0
# With each step, what the earlier ones took counts this much less.
_FADE = 0.7
_STEP_FADE = 0.95
# The front hears of the pace again when it has changed by this factor.
_NEWS = 1.25


class Pacer:
    """Owns the limit on a step's time, and what recent steps took.

    The loop asks for `max_work` before each step, and calls `note_step` after it. Work is counted as
    `Scheduler.prompt_work` counts it. For a pooling model, all work is a prompt's.
    """

    def __init__(self) -> None:
        self.limit: float | None = None
        self._decode_seconds = self._step_seconds = 0.0
        # For steps with prompts: their work, their time, and the part of it that the prompts took. These
        # are fading sums, so that a large chunk says more about the rate than a small one.
        self._work = self._seconds = self._prompt_seconds = 0.0
        # What the vision tower has taken since the last step with a prompt.
        self._tower_seconds = 0.0
        # What the last step took, if the next was queued behind it.
        self._seconds_before = 0.0
        self._told = Pace()

    @property
    def max_work(self) -> float:
        """The prompt work that the next step has time for."""
        if self.limit is None:
            return math.inf
        if not self._prompt_seconds:
            return _FIRST_WORK
        # Every step costs what a decode does. However short the limit, prompts get at least as much again.
        seconds = max(self.limit - self._decode_seconds, self._decode_seconds)
        return seconds * self._work / self._prompt_seconds

    def note_step(self, prompt_work: float, seconds: float, *, followed: bool = False) -> None:
        """A step is `followed` if the next was launched behind it, so that a pause could wait for both."""
        self._step_seconds = max(self._seconds_before + seconds, _STEP_FADE * self._step_seconds)
        self._seconds_before = seconds if followed else 0.0
        if prompt_work:
            self._work = _FADE * self._work + prompt_work
            self._seconds = _FADE * self._seconds + seconds + self._tower_seconds
            self._tower_seconds = 0.0
            for_prompts = max(seconds - self._decode_seconds, seconds / 2)
            self._prompt_seconds = _FADE * self._prompt_seconds + for_prompts
        else:
            # One slow step, as of a process that was frozen, must not make all later steps long.
            self._decode_seconds = min(seconds, _NEWS * self._decode_seconds or seconds)

    def note_tower_step(self, seconds: float) -> None:
        """The tower's time lowers the reported rate of prompts, but does not make their chunks shorter."""
        self._step_seconds = max(seconds, _STEP_FADE * self._step_seconds)
        self._tower_seconds += seconds

    def take_news(self) -> Pace | None:
        """Returns the pace, if it differs much from the one that was last returned."""
        told, seconds = self._told, self._step_seconds
        rate = self._work / self._seconds if self._seconds else 0.0
        if _near(rate, told.prefill_rate) and _near(seconds, told.step_seconds, within=0.01):
            return None
        self._told = Pace(rate, seconds)
        return self._told


def attention_span(setup: WorkerSetup) -> float:
    """The context at which a token's attention takes about as much arithmetic as its matrix products.

    A layer of width `w` multiplies by some `12 w²` weights, and attention by `2 w` for each token seen.
    """
    return 6 * setup.spec.hidden_size


def _near(value: float, other: float, within: float = 0.0) -> bool:
    return other / _NEWS - within <= value <= other * _NEWS + within
