"""One worker process, from its start until it has been reaped."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hotseat_engine.contract import Problem
from hotseat_engine.front.requests.poison import KILLED
from hotseat_engine.front.workers.channel import Channel
from hotseat_engine.front.workers.spawner import Spawner

DIED = "WorkerDied"


class WorkerProcess:
    """Owns a worker's pid, the channel to it, and the thread that waits for its end."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self._pid = pid
        self.channel = channel
        # Each worker has its own thread, since those of a shared pool could all be waiting for other ranks.
        reaper = ThreadPoolExecutor(1)
        # This gives the exit status, once the process has been reaped.
        self.ended = asyncio.wrap_future(reaper.submit(_reap, pid))
        reaper.shutdown(wait=False)

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, spawner: Spawner) -> AsyncIterator["WorkerProcess"]:
        """Forks a worker. On exit it kills and reaps the worker, so its memory is known to be free."""
        with contextlib.closing(Channel()) as channel:
            worker = cls(await spawner.spawn(channel.address), channel)
            try:
                yield worker
            finally:
                worker.kill()
                await asyncio.shield(worker.ended)

    def kill(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def is_stopped(self) -> bool:
        """True if a signal or a debugger has stopped the process."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        return False

    @property
    def death(self) -> Problem | None:
        """How the process has ended, or None if it has not."""
        if not self.ended.done():
            return None
        status = self.ended.result()
        how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        reason = KILLED if -status in (signal.SIGKILL, signal.SIGTERM) else DIED
        return Problem(reason, f"the worker ended {how}", transient=True)


def _reap(pid: int) -> int:
    """Waits for a worker's end, and ends any compiler that it had started."""
    # The group is killed before the worker is reaped, while its pid cannot be given to another group.
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    return status
