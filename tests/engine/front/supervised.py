"""A real supervisor in the test's own process, with real workers on the stand-in GPU.

A fallback lasts as long as its supervisor, so each case needs a new one. They share a spawner, whose imports
would be most of their time.
"""

import asyncio
import contextlib
import ctypes
import os
import tempfile
from dataclasses import dataclass
from unittest import mock

from msgspec.structs import replace

from hotseat_engine.front.metrics import Metrics
from hotseat_engine.front.requests.journal import Journal, Unread
from hotseat_engine.front.workers import watchdog
from hotseat_engine.front.workers.spawner import Spawner
from hotseat_engine.front.workers.supervisor import Supervisor
from hotseat_engine.ipc.messages import Generate
from hotseat_engine.ipc.vocabulary import Vocabulary, write_vocabulary
from hotseat_shared.linux.memory_file import memory_file
from tests.engine.tiny import GREEDY

_SET_CHILD_SUBREAPER = 36


@dataclass
class Supervised:
    supervisor: Supervisor
    journal: Journal
    # What it has held, and what it has said of its progress, at each change.
    holdings: list[int]
    progress: list[str]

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


@contextlib.contextmanager
def spawner_with(environment, *, ranks, timeout=120, kind="cpu"):
    """A spawner whose children inherit two files for each rank's weight image."""
    with contextlib.ExitStack() as stack:
        on_disk = [stack.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(ranks)]
        in_memory = [stack.enter_context(os.fdopen(memory_file("image"))).fileno() for _ in range(ranks)]
        vocabulary = write_vocabulary(Vocabulary("", 0, []))
        with mock.patch.dict(os.environ, environment):
            spawner = Spawner([*on_disk, *in_memory], vocabulary, ranks=ranks, timeout=timeout, kind=kind)
        spawner.image_fds = list(zip(on_disk, in_memory, strict=True))
        # Later tests' orphans are not this process's to reap.
        stack.callback(ctypes.CDLL(None).prctl, _SET_CHILD_SUBREAPER, 0)
        yield stack.enter_context(contextlib.closing(spawner))


@contextlib.asynccontextmanager
async def supervised(setups, spawner, hanging=lambda deaths: False, *, granted=True):
    """It is `granted` what it needs. Its watchdog is quick only while the workers are `hanging`."""

    def on_state(workers):
        holdings.append(workers.held)
        progress.append(workers.progress)
        if granted:
            supervisor.set_grant(workers.footprint.minimum)

    def on_requests():
        supervisor.set_demand(has_requests=bool(journal.entries))

    def time_allowed(heartbeat, *_):
        deaths = len(supervisor.workers.restarts.crashes)
        return 0.1 if heartbeat.activity == "loading" and hanging(deaths) else 120

    setups = [
        replace(setup, image_fd=on_disk, memory_fd=in_memory)
        for setup, (on_disk, in_memory) in zip(setups, spawner.image_fds, strict=False)
    ]
    holdings, progress, journal, timeouts = [], [], Journal(on_requests), watchdog.Timeouts(120, 120)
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
            yield Supervised(supervisor, journal, holdings, progress)
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running
