"""A simulated engine's scheduler. Like the real one, it admits in order and preempts the newest request."""

import itertools
from collections import deque
from dataclasses import dataclass

from hotseat_operator.simulator.costs import BLOCK_SIZE, Costs

# These are the real engine's token budget for a step, and how far ahead of a request it asks for KV.
_STEP_TOKENS = 4096
_AHEAD = 256


@dataclass(eq=False, slots=True)
class Job:
    """One request while it is simulated."""

    model: str
    arrived: float
    # The tokens of its prompt and of its output so far.
    length: int
    # The length at which it ends. The scheduler makes no decision from this, as a real one could not.
    final: int
    # When it last got a token or, before its first, when it arrived.
    served: float
    # Its longest time without the GPU.
    wait: float = 0.0
    offloaded: bool = False


class Batch:
    """Owns one engine's waiting and running requests, and counts their KV.

    `Engine` calls `schedule` before each run of steps, and `record` after it.
    """

    def __init__(self, costs: Costs) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._costs = costs
        # The KV that the grant allows, and the KV in use, both in tokens.
        self._room = self._used = 0
        self._joining: list[Job] = []

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def demand(self) -> int:
        """The KV tokens that a real front would ask for, which does not know when a request will end."""
        next_up = itertools.islice(self.waiting, self._costs.max_num_seqs - len(self.running))
        tokens = self._used + sum(job.length for job in next_up)
        tokens += min(len(self), self._costs.max_num_seqs) * (_AHEAD + BLOCK_SIZE)
        return 1 << (tokens - 1).bit_length() if tokens else 0

    def resize(self, room: int) -> int:
        """Preempts requests until the KV fits in `room` tokens. Returns the bytes to copy out first."""
        self._room, preempted = room, 0
        while self._used > room:
            preempted += self._preempt(offload=self._costs.kv_offload)
        return preempted * self._costs.kv_per_token if self._costs.kv_offload else 0

    def schedule(self) -> tuple[int, float]:
        """Returns how many steps can run before the batch changes, and the first one's prefill time."""
        costs, running = self._costs, self.running
        while self._used + len(running) > self._room:
            self._preempt(offload=False)
        self._joining, tokens, prefill = [], 0, 0.0
        while self.waiting and len(running) < costs.max_num_seqs:
            job = self.waiting[0]
            if self._used + job.length + len(running) >= self._room:
                break
            if tokens and tokens + job.length > _STEP_TOKENS:
                break
            running.append(self.waiting.popleft())
            self._joining.append(job)
            self._used += job.length
            if job.offloaded:
                prefill += job.length * costs.kv_per_token / costs.copy_rate
            else:
                tokens += job.length
        if self._joining:
            return 1, prefill + tokens / costs.prefill_rate
        # Demand grows with every token, so a long run of steps is cut short to let the engine report.
        first_end = min(job.final - job.length for job in running)
        return min(first_end, (self._room - self._used) // len(running), _AHEAD // 2), 0.0

    def record(self, steps: int, now: float) -> None:
        for job in self._joining:
            job.wait = max(job.wait, now - job.served)
        for job in self.running:
            job.length += steps
            job.served = now
        self.running = [job for job in self.running if job.length < job.final]
        self._used = sum(job.length for job in self.running)

    def _preempt(self, *, offload: bool) -> int:
        job = self.running.pop()
        job.offloaded = offload
        self._used -= job.length
        self.waiting.appendleft(job)
        return job.length
