"""The first load, sleeps and wakes of an engine that runs alone. `apis/vllm/sleep.py` has their routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from hotseat_engine.config.options import Options
from hotseat_engine.contract import OUT_OF_MEMORY, READY_STATES, Problem, State
from hotseat_engine.errors import Unservable
from hotseat_engine.front.grants.local_grant import LocalGrant
from hotseat_engine.front.requests.journal import Journal
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_shared.http.refusal import Refusal

log = logging.getLogger(__name__)

# vLLM's names for the parts of a model that can be woken separately.
TAGS = frozenset({"weights", "kv_cache"})
# What becomes of open requests at a sleep.
Mode = Literal["keep", "wait", "abort"]
# Waits until a condition on the replica's state holds.
Until = Callable[[Callable[[], bool]], Awaitable[None]]


class SleepController:
    """Runs sleep and wake calls one at a time: each sets the local grant's goal, and waits for the outcome.

    It owns the set of tags that are awake, and the queue of calls. `local_grant.py` finds the memory.
    """

    def __init__(
        self,
        options: Options,
        local_grant: LocalGrant,
        supervisor: Supervisor,
        journal: Journal,
        until: Until,
    ) -> None:
        self.local_grant = local_grant
        # True once the first load has ended, or has given up waiting for memory.
        self.started = False
        self._options = options
        self._supervisor = supervisor
        self._journal = journal
        self._until = until
        self._awake_tags = TAGS
        self._calls = asyncio.Lock()
        self._queued_sleeps = 0
        self._shortage_at_start: Problem | None = None

    @property
    def shortage(self) -> Problem | None:
        """Why the engine is waiting for memory, or why it has never loaded."""
        loaded = self._supervisor.workers.loaded
        return self.local_grant.shortage or (None if loaded else self._shortage_at_start)

    @property
    def refusal(self) -> Refusal | None:
        """Without the sleep routes there is no wake to refuse, so requests are told of a shortage."""
        if not self.started or self._options.enable_sleep_mode or self._supervisor.workers.loaded:
            return None
        return self._no_room(shortage) if (shortage := self.shortage) else None

    async def start(self) -> None:
        """Waits for the first load. Raises `Unservable` if it fails for any reason but a lack of memory."""
        await self._until(lambda: self._reached_or_failed() or self.local_grant.shortage is not None)
        deadline = time.monotonic() + self._options.wake_timeout
        if shortage := self.local_grant.shortage:
            log.warning("waiting for memory: %s", shortage.message)
        await self._until(lambda: self._reached_or_failed() or self._still_short_at(deadline))
        if failure := self._failure():
            raise Unservable(failure.reason, failure.message)
        self._shortage_at_start = self.local_grant.shortage
        if self._shortage_at_start:
            log.error("%s", self._no_room(self._shortage_at_start))
            if self._options.enable_sleep_mode:
                await self._shrink_to(frozenset())
        self.started = True
        # Setting the goal again wakes the calls that are waiting for `started`.
        self._set_goal(self._awake_tags)

    def is_sleeping(self) -> bool:
        """True from when the memory is free until all of it is back."""
        workers = self._supervisor.workers
        never_loaded = not workers.loaded and not workers.held and self.local_grant.goal == State.ASLEEP
        if workers.state not in READY_STATES and not never_loaded:
            self._refuse_if_failed()
            raise Refusal(503, f"the model is neither asleep nor awake, but {workers.state}")
        return workers.state != State.AWAKE

    async def sleep(self, level: int, mode: Mode) -> None:
        """Returns once the memory is free, and the weight image is where this sleep level keeps it."""
        self._queued_sleeps += 1
        async with self._calls:
            self._queued_sleeps -= 1
            await self._until(self._may_be_interrupted)
            await self._abort_or_await_requests(mode)
            await self._shrink_to(frozenset())
            self._refuse_if_failed()
            if problem := await self._supervisor.set_sleep_level(level):
                message = f"the model is asleep, but not at level {level}: {problem.message}"
                raise Refusal(503, message, param="level", code="level_unavailable")

    async def wake(self, tags: frozenset[str]) -> None:
        """Wakes these parts. Only a lack of memory counts against the time-out. A refused wake is undone."""
        deadline = time.monotonic() + self._options.wake_timeout
        async with self._calls:
            before = self._awake_tags
            self._set_goal(before | tags)
            # A queued sleep calls off a wake that is waiting for memory.
            await self._until(
                lambda: (
                    self._reached_or_failed() or self._still_short_at(0 if self._queued_sleeps else deadline)
                )
            )
            self._refuse_if_failed()
            if shortage := self.local_grant.shortage:
                await self._shrink_to(before)
                if self._queued_sleeps:
                    message = f"the model was told to sleep while it waited for memory: {shortage.message}"
                    raise Refusal(409, message, code="superseded")
                raise self._no_room(shortage)

    def _set_goal(self, tags: frozenset[str]) -> None:
        """KV lies behind the weights in the arena, so `kv_cache` without `weights` maps nothing."""
        self._awake_tags = tags
        self.local_grant.set_goal(
            State.AWAKE if tags == TAGS else State.DOZING if "weights" in tags else State.ASLEEP
        )

    async def _shrink_to(self, tags: frozenset[str]) -> None:
        """Returns once the workers hold no more than these tags need."""
        self._set_goal(tags)
        await self._until(lambda: self._supervisor.workers.held <= self.local_grant.grant)

    async def _abort_or_await_requests(self, mode: Mode) -> None:
        entries, supervisor = self._journal.entries, self._supervisor
        if mode == "abort":
            refusal = Refusal(503, "the model was told to sleep, with mode=abort", code="aborted")
            self._journal.refuse(list(entries.values()), refusal)
        elif mode == "wait":
            begun = set(entries)
            await self._until(lambda: begun.isdisjoint(entries) or supervisor.workers.state != State.AWAKE)

    def _may_be_interrupted(self) -> bool:
        """False in the middle of a restart, since a sleep would then leave no worker."""
        workers = self._supervisor.workers
        return workers.state in (*READY_STATES, State.FAILED) or not workers.grant_serves

    def _reached_or_failed(self) -> bool:
        return self.local_grant.reached or self._failure() is not None

    def _still_short_at(self, deadline: float) -> bool:
        return self.local_grant.shortage is not None and time.monotonic() >= deadline

    def _failure(self) -> Problem | None:
        """Why no worker stays up, unless it is a lack of memory, which may pass."""
        failure = self._supervisor.workers.failure
        return failure if failure and failure.reason != OUT_OF_MEMORY else None

    def _refuse_if_failed(self) -> None:
        if failure := self._failure():
            message = f"model {self._options.names[0]} has failed: {failure.message}"
            raise Refusal(503, message, code="model_failed")

    def _no_room(self, shortage: Problem) -> Refusal:
        message = (
            f"model {self._options.names[0]} did not get its memory within {self._options.wake_timeout:g} s: "
            f"{shortage.message.rstrip('.')}. "
            "Put another engine to sleep, or lower its --gpu-memory-utilization."
        )
        return Refusal(503, message, code="out_of_memory")
