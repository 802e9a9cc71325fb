"""How many tokens a step may hold."""

import logging
import time

from hotseat_engine.ipc.heartbeat import BEAT_SECONDS

log = logging.getLogger(__name__)

# The budget doubles again after each run of this many good steps.
_CALM_STEPS = 100
# How often the smallest step may run out of memory in a row, a beat apart, before the worker gives up.
_LEAST_STEP_TRIES = 20


class TokenBudget:
    """Owns the limit on a step's tokens. It halves when a step runs out of memory, and slowly recovers."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._good_steps = self._failed_tries = 0

    @property
    def exhausted(self) -> bool:
        return self._failed_tries >= _LEAST_STEP_TRIES

    def note_success(self) -> None:
        self._good_steps, self._failed_tries = self._good_steps + 1, 0
        if self._good_steps % _CALM_STEPS == 0:
            self.tokens = min(2 * self.tokens, self._most)

    def note_out_of_memory(self, tokens: int, least: int = 1) -> None:
        """`least` is the size of the smallest step that could have been taken instead."""
        self.tokens, self._good_steps = min(max(tokens // 2, least), self._most), 0
        log.warning("a step of %d tokens ran out of memory; going on with %d", tokens, self.tokens)
        if tokens == least:
            self._failed_tries += 1
            time.sleep(BEAT_SECONDS)
