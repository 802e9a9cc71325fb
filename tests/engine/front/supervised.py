"""A real supervisor in the test's own process, with real workers on the stand-in GPU.

A fallback lasts as long as its supervisor, so each case needs a new one. They share a spawner, whose imports
would be most of their time.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from unittest import mock

from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.requests.journal import Journal, Unread
from hotseat_engine.front.workers import watchdog
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_engine.ipc.messages import Generate
from tests.engine.tiny import GREEDY


@dataclass
class Supervised:
    supervisor: Supervisor
    journal: Journal
    # What it has held, at each change.
    holdings: list[int]

    @property
    def workers(self):
        return self.supervisor.workers

    @property
    def crashes(self):
        return [f"{crash.reason}: {crash.message}" for crash in self.workers.restarts.crashes]

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)

    async def generate(self, prompt, count):
        entry = self.journal.open(Generate(0, prompt, len(prompt) + count, frozenset(), GREEDY), [], Unread())
        await self.until(lambda: len(entry.made) == count or self.workers.failure)
        return entry.made


@contextlib.asynccontextmanager
async def supervised(setups, spawner, hanging=lambda deaths: False):
    """It is granted what it needs. Its watchdog is quick only while the workers are known to be `hanging`."""

    def on_state(workers):
        holdings.append(workers.held)
        supervisor.set_grant(workers.footprint.minimum)

    def on_requests():
        supervisor.set_demand(has_requests=bool(journal.entries))

    def time_allowed(heartbeat, *_):
        deaths = len(supervisor.workers.restarts.crashes)
        return 0.1 if heartbeat.activity == "loading" and hanging(deaths) else 120

    holdings, journal, timeouts = [], Journal(on_requests), watchdog.Timeouts(120, 120)
    supervisor = Supervisor(
        setups, journal, Metrics("m"), spawner=spawner, timeouts=timeouts, on_state=on_state
    )
    with (
        mock.patch.object(watchdog, "time_allowed", time_allowed),
        mock.patch.object(spawner, "heartbeat_fds", spawner.heartbeat_fds[: len(setups)]),
    ):
        running = asyncio.create_task(supervisor.run())
        try:
            on_state(supervisor.workers)
            yield Supervised(supervisor, journal, holdings)
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running
