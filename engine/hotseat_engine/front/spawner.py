"""The front's hold on the process that forks its workers. If that has gone, it is started again."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

from hotseat_shared.lineage import adopt_orphans

# For importing torch from a cold, slow disk.
_START_SECONDS = 600


class Spawner:
    def __init__(self, inherited: list[int], vocabulary_fd: int) -> None:
        """Starts it at once, so that it imports while the replica waits for its first turn."""
        adopt_orphans()
        self._inherited = inherited
        self._vocabulary_fd = vocabulary_fd
        self._start()

    async def spawn(self, address: str) -> int:
        """The pid of a new worker, which is a child of this process and leads a process group."""
        with contextlib.suppress(OSError):
            return await self._ask(address)
        self.close()
        self._start()
        return await self._ask(address)

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid(), self._vocabulary_fd))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotseat_engine.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[*self._inherited, self._vocabulary_fd, theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which drains first
            )

    async def _ask(self, address: str) -> int:
        self._channel.send(address.encode())
        answer = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._channel, 32))
        try:
            async with asyncio.timeout(_START_SECONDS):
                while not answer.done():
                    # No watchdog is on it, so a stop signal is simply undone.
                    self._process.send_signal(signal.SIGCONT)
                    await asyncio.wait([answer], timeout=1)
        finally:
            answer.cancel()
        if not answer.result():
            raise OSError("the process that forks them has ended; the log says why")
        return int(answer.result())
