"""An engine that runs alone has no arbiter. Its first load, sleeps and wakes happen here, one at a time."""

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
from hotseat_shared.refusal import Refusal

log = logging.getLogger(__name__)

TAGS = frozenset({"weights", "kv_cache"})
# What becomes of open requests at a sleep.
Mode = Literal["keep", "wait", "abort"]


class SleepController:
    def __init__(
        self,
        options: Options,
        local_grant: LocalGrant,
        supervisor: Supervisor,
        journal: Journal,
        until: Callable[[Callable[[], bool]], Awaitable[None]],
    ) -> None:
        self.local_grant = local_grant
        # The first load has ended, or has waited for memory in vain.
        self.started = False
        self._options = options
        self._supervisor = supervisor
        self._journal = journal
        self._until = until
        self._woken = TAGS
        self._calls = asyncio.Lock()
        self._sleeps_in_line = 0
        self._gave_up: Problem | None = None

    @property
    def lack(self) -> Problem | None:
        """Why it waits for memory, or why it has never loaded."""
        return self.local_grant.lack or (None if self._supervisor.loaded else self._gave_up)

    @property
    def refusal(self) -> Refusal | None:
        """Without sleep routes no wake can be refused, so requests are told why the model does not load."""
        lack = (
            self.started and not self._options.enable_sleep_mode and not self._supervisor.loaded and self.lack
        )
        return self._no_room(lack) if lack else None

    async def start(self) -> None:
        """Raises `Unservable` for a model that fails to load for any reason but a lack of memory."""
        deadline = time.monotonic() + self._options.wake_timeout
        await self._until(lambda: self._settled() or self.local_grant.lack is not None)
        if lack := self.local_grant.lack:
            log.warning("waiting for memory: %s", lack.message)
        await self._until(lambda: self._settled() or self._lacking_after(deadline))
        if failure := self._failure():
            raise Unservable(failure.reason, failure.message)
        self._gave_up = self.local_grant.lack
        if self._gave_up:
            log.error("%s", self._no_room(self._gave_up))
            if self._options.enable_sleep_mode:
                await self._fall_back(frozenset())
        self.started = True
        # This tells the calls that wait for the start.
        self._aim(self._woken)

    def is_sleeping(self) -> bool:
        """True once the memory is free, and until all of it is back."""
        supervisor = self._supervisor
        never_loaded = not supervisor.loaded and not supervisor.held and self.local_grant.goal == State.ASLEEP
        if supervisor.state not in READY_STATES and not never_loaded:
            self._refuse_if_failed()
            raise Refusal(503, f"the model is neither asleep nor awake, but {supervisor.state}")
        return supervisor.state != State.AWAKE

    async def sleep(self, level: int, mode: Mode) -> None:
        """Returns once the memory is free, and the weight image is where this level has it."""
        self._sleeps_in_line += 1
        async with self._calls:
            self._sleeps_in_line -= 1
            await self._until(self._may_be_interrupted)
            await self._see_to_requests(mode)
            await self._fall_back(frozenset())
            self._refuse_if_failed()
            if problem := await self._supervisor.set_sleep_level(level):
                message = f"the model is asleep, but not at level {level}: {problem.message}"
                raise Refusal(503, message, param="level", code="level_unavailable")

    async def wake(self, tags: frozenset[str]) -> None:
        """Only a lack of memory counts against the time-out. A wake that is refused is undone."""
        deadline = time.monotonic() + self._options.wake_timeout
        async with self._calls:
            before = self._woken
            self._aim(before | tags)
            await self._until(
                lambda: self._settled() or self._lacking_after(0 if self._sleeps_in_line else deadline)
            )
            self._refuse_if_failed()
            if lack := self.local_grant.lack:
                await self._fall_back(before)
                if self._sleeps_in_line:
                    message = f"the model was told to sleep while it waited for memory: {lack.message}"
                    raise Refusal(409, message, code="superseded")
                raise self._no_room(lack)

    def _aim(self, woken: frozenset[str]) -> None:
        """KV lies behind the weights in the arena, so its tag alone moves nothing."""
        self._woken = woken
        self.local_grant.aim(
            State.AWAKE if woken == TAGS else State.DOZING if "weights" in woken else State.ASLEEP
        )

    async def _fall_back(self, woken: frozenset[str]) -> None:
        """Returns once it holds no more than that needs."""
        self._aim(woken)
        await self._until(lambda: self._supervisor.held <= self.local_grant.grant)

    async def _see_to_requests(self, mode: Mode) -> None:
        entries, supervisor = self._journal.entries, self._supervisor
        if mode == "abort":
            refusal = Refusal(503, "the model was told to sleep, with mode=abort", code="aborted")
            self._journal.refuse(list(entries.values()), refusal)
        elif mode == "wait":
            begun = set(entries)
            await self._until(lambda: begun.isdisjoint(entries) or supervisor.state != State.AWAKE)

    def _may_be_interrupted(self) -> bool:
        """A sleep in the middle of a restart would leave no worker."""
        supervisor = self._supervisor
        return (
            supervisor.state in (*READY_STATES, State.FAILED)
            or self.local_grant.grant < supervisor.footprint.minimum
        )

    def _settled(self) -> bool:
        return self.local_grant.reached or self._failure() is not None

    def _lacking_after(self, deadline: float) -> bool:
        return self.local_grant.lack is not None and time.monotonic() >= deadline

    def _failure(self) -> Problem | None:
        failure = self._supervisor.failure
        return failure if failure and failure.reason != OUT_OF_MEMORY else None

    def _refuse_if_failed(self) -> None:
        if failure := self._failure():
            message = f"model {self._options.names[0]} has failed: {failure.message}"
            raise Refusal(503, message, code="model_failed")

    def _no_room(self, lack: Problem) -> Refusal:
        message = (
            f"model {self._options.names[0]} did not get its memory within {self._options.wake_timeout:g} s: "
            f"{lack.message.rstrip('.')}. Put another engine to sleep, or lower its --gpu-memory-utilization."
        )
        return Refusal(503, message, code="out_of_memory")
