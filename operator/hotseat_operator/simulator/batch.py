"""A simulated engine's scheduler. Like the real one, it admits in order and preempts the newest request.

A trace has no keys, so all requests are one key's, and the lines of batches always go after the others.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from hotseat_engine import contract
from hotseat_engine.contract import Footprint

# Demand grows with every token, so a run of steps is cut short here to let the engine report.
_LONGEST_RUN = 128


@dataclass(eq=False, slots=True)
class Job:
    """One request while it is simulated. It is an `OpenRequest`, and its sizes are in tokens."""

    model: str
    arrived: float
    prompt: int
    # The length at which it ends. The engine makes no decision from this, as a real one could not.
    final: int
    # The length at which its engine would end it, since a trace does not have `max_tokens`.
    limit: int
    # Its prompt and its output so far.
    length: int
    # When it last got a token or, before its first, when it arrived.
    served: float
    # Its longest time without the GPU.
    wait: float = 0.0
    # The tokens whose KV exists, and those of which host memory has a copy.
    computed: int = 0
    saved: int = 0
    # When it is due, if it is a line of a batch.
    due: float | None = None
    # The KV that a turn must hold for it. It is stored, since each report reads every request's.
    reach: int = field(init=False)

    def __post_init__(self) -> None:
        self.extend_reach()

    def extend_reach(self) -> None:
        self.reach = contract.reach(self.prompt, self.length - self.prompt, self.limit)


def is_line(job: Job) -> bool:
    return job.due is not None


class Work(NamedTuple):
    """A run of steps in which the batch does not change."""

    steps: int
    # The tokens that its first step computes beyond one for each request.
    prefill: int
    # The tokens whose KV is copied to or from host memory before it.
    copied: int


class Batch:
    """Owns one engine's waiting and running requests, and counts their KV on the GPU and in host memory.

    The KV of finished requests stays as a prefix cache. No request hits it, since a trace has no text, but
    it is copied to host memory when it is evicted. `Engine` calls `schedule` before each run of steps, and
    `record` after it.
    """

    def __init__(self, footprint: Footprint) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._max_num_seqs = footprint.max_num_seqs
        self._block_size = footprint.block_size
        # What a request of a given length holds, and the part of that which is its recurrent state.
        self._held = footprint.request_tokens
        self._state = self._held(0)
        # A state or a window is valid at one position only, so a part of such a request is of no use.
        self._whole_only = bool(self._state or footprint.windows)
        # The most that a further token adds.
        self._growth = self._held(1) - self._state
        self._host = footprint.host_tokens
        # The KV that the grant allows, that running requests hold, and the prefix cache's that is not saved.
        self._room = self._used = self._cached = 0
        # The tokens that the newest running request still lacks after the scheduled step.
        self._unfinished = 0
        # True if a worker has ended under its requests since their last token. The next pause may do so too.
        self._dropped = False

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def keeps_progress(self) -> bool:
        """Whether a pause would keep all that the oldest request has computed."""
        if self._dropped or not self.running:
            return False
        return self._held(self.running[0].computed) <= self._host

    def resize(self, room: int) -> int:
        """Fits the KV in `room` tokens. Returns how many are copied to host memory first."""
        self._room = room
        saved = self._preempt()
        return saved + min(self._evict(), self._host - saved)

    def save_cache(self) -> int:
        """Copies the prefix cache to host memory, as far as it fits. Returns the tokens that are copied."""
        saved, self._cached = min(self._cached, self._host), 0
        return saved

    def drop(self) -> None:
        """Loses all KV, as the end of a worker does."""
        self.resize(0)
        self._dropped = bool(self.waiting)
        for job in self.waiting:
            job.computed = job.saved = 0

    def schedule(self, budget: int) -> Work | None:
        """Chooses the next steps, each of at most `budget` tokens. None if no request fits in the KV."""
        copied, resident = self._preempt(), self._put_lines_last()
        running, waiting = self.running, self.waiting
        # Only the newest running request can be part of the way through its prompt.
        lacking = running[-1].length - running[-1].computed - 1 if running else 0
        changed = bool(self._unfinished)
        while waiting and len(running) < self._max_num_seqs and len(running) + lacking < budget:
            job = waiting[0]
            if self._used + (size := self._size(job)) > self._room:
                break
            running.append(waiting.popleft())
            self._used += size
            copied += 0 if job in resident else self._held(job.computed) - self._state
            lacking += job.length - job.computed - 1
            changed = True
        if not running:
            return None
        copied += min(self._evict(), self._host)
        prefill = min(lacking, max(budget - len(running), 1))
        self._unfinished = lacking - prefill
        if changed:
            return Work(1, prefill, copied)
        first_end = min([job.final - job.length for job in running])
        until_full = (self._room - self._used) // (len(running) * self._growth) + 1
        return Work(min(first_end, until_full, _LONGEST_RUN), 0, copied)

    def record(self, steps: int, now: float) -> bool:
        """Advances the running requests. Returns whether any of them got a token."""
        prefilling = self.running.pop() if self._unfinished else None
        made, going_on = bool(self.running), []
        for job in self.running:
            if steps == 1 and now - job.served > job.wait:
                job.wait = now - job.served
            job.length += steps
            job.computed, job.served = job.length - 1, now
            if job.length < job.final:
                going_on.append(job)
                if job.length >= job.reach:
                    job.extend_reach()
            else:
                self._cached += self._unsaved(job, job.length)
        if prefilling:
            prefilling.computed = prefilling.length - self._unfinished
            going_on.append(prefilling)
        self.running, self._used = going_on, sum(map(self._size, going_on))
        self._dropped &= not made
        return made

    def _put_lines_last(self) -> list[Job]:
        """Has the lines queue behind any other request that waits. Returns those that were running."""
        running, waiting, lines = self.running, self.waiting, []
        if not waiting or not any(map(is_line, (waiting[0], waiting[-1], *running[-1:]))):
            return []
        if not all(map(is_line, waiting)):
            while running and is_line(running[-1]):
                lines.append(job := running.pop())
                self._used -= self._size(job)
        waiting.extendleft(lines)
        self.waiting = deque(sorted(waiting, key=is_line))
        return lines

    def _size(self, job: Job) -> int:
        return self._held(job.length + -job.length % self._block_size)

    def _unsaved(self, job: Job, length: int) -> int:
        """The KV of the job's first `length` tokens that host memory has no copy of."""
        return max(self._held(length) - self._held(job.saved), 0)

    def _preempt(self) -> int:
        """Preempts the requests that lack room. Returns the tokens that are copied to host memory."""
        if self._used <= self._room:
            return 0
        while self._used > self._room:
            self.waiting.appendleft(job := self.running.pop())
            self._used -= self._size(job)
        # The oldest requests keep their KV, and the others compute again what host memory has no room for.
        left, copied = self._host, 0
        for job in self.waiting:
            if job.computed:
                if self._held(job.computed) > left:
                    job.computed = 0 if self._whole_only else left
                copied += self._unsaved(job, job.computed)
                job.saved = job.computed
                left -= self._held(job.computed) if job.computed else 0
        return copied

    def _evict(self) -> int:
        """Evicts as much of the prefix cache as the running requests need. Returns its tokens."""
        evicted = max(self._used + self._cached - self._room, 0)
        self._cached -= evicted
        return evicted


class PoolingBatch:
    """A `Batch` for a model that embeds or reranks. It holds no KV, so a pause loses nothing.

    A request's prompt is all its texts, and each step is shared evenly among the requests.
    """

    keeps_progress = True

    def __init__(self, footprint: Footprint) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._max_num_seqs = footprint.max_num_seqs
        # The tokens that the scheduled step computes of each running request.
        self._shares: list[int] = []

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def resize(self, room: int) -> int:
        return 0

    def save_cache(self) -> int:
        return 0

    def drop(self) -> None:
        """The front has every result so far."""

    def schedule(self, budget: int) -> Work:
        jobs = [*self.running, *self.waiting]
        interactive = [job for job in jobs if not is_line(job)]
        if 0 < len(interactive) < len(jobs):
            self.running, self.waiting = [], deque([*interactive, *filter(is_line, jobs)])
        running, most = self.running, min(self._max_num_seqs, budget, len(interactive or jobs))
        while len(running) < most:
            running.append(self.waiting.popleft())
        # The shortest go first, and leave what they do not need to the others.
        running.sort(key=lambda job: job.prompt - job.computed)
        self._shares = []
        for done, job in enumerate(running):
            self._shares.append(min(job.prompt - job.computed, max(budget // (len(running) - done), 1)))
            budget -= self._shares[-1]
        return Work(1, sum(self._shares), 0)

    def record(self, steps: int, now: float) -> bool:
        for job, share in zip(self.running, self._shares, strict=True):
            job.computed, job.wait, job.served = job.computed + share, max(job.wait, now - job.served), now
            if job.computed == job.prompt:
                job.length = job.final
        self.running = [job for job in self.running if job.length < job.final]
        return True
