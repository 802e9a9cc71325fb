"""The front's handle on the process that imports torch once, and then forks each worker."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys

from hotseat_engine.contract import DeviceKind
from hotseat_engine.front.workers.stall import Stall
from hotseat_engine.ipc.heartbeat import BEAT_SECONDS
from hotseat_shared.linux.lineage import adopt_orphans
from hotseat_shared.linux.memory_file import memory_file


class Spawner:
    """Owns the spawner process, which it starts again if it has ended, and the files that workers inherit.

    A wait for the process raises `TimeoutError` if it stalls, and `ConnectionError` if it ends. The other
    side is the `__main__` module of `hotseat_engine.worker`.
    """

    _process: subprocess.Popen[bytes]
    _imported: bool

    def __init__(
        self,
        inherited: list[int],
        vocabulary_fd: int,
        *,
        ranks: int,
        timeout: float,
        kind: DeviceKind = "cpu",
    ) -> None:
        """Starts the process at once. `imported` waits for it."""
        adopt_orphans()
        # Workers inherit these too: a file for each rank's heartbeat, and one for the ranks to meet in.
        self.heartbeat_fds = [memory_file("hotseat-heartbeat") for _ in range(ranks)]
        self.rendezvous_fd = memory_file("hotseat-rendezvous")
        self._inherited = [*inherited, *self.heartbeat_fds, self.rendezvous_fd]
        self._vocabulary_fd = vocabulary_fd
        self._timeout = timeout
        self._kind = kind
        self._start()

    @property
    def ready(self) -> bool:
        """True if the process can fork at once."""
        return self._imported and self._process.poll() is None

    async def imported(self) -> None:
        """Waits until the process can fork."""
        if self._process.poll() is not None:
            self._restart()
        if not self._imported:
            await self._receive()
            self._imported = True

    async def spawn(self, address: str) -> int:
        """Forks a worker, and returns its pid. It is a child of the front, and leads a process group."""
        with contextlib.suppress(ConnectionError):
            return await self._ask(address)
        self._restart()
        return await self._ask(address)

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        # A spawner that is stuck in the kernel cannot end. It holds nothing on a device, so it is left.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _restart(self) -> None:
        self.close()
        self._start()

    def _start(self) -> None:
        self._imported = False
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid(), self._vocabulary_fd, self._kind))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotseat_engine.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[*self._inherited, self._vocabulary_fd, theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which drains first
            )

    async def _ask(self, address: str) -> int:
        await self.imported()
        self._channel.send(address.encode())
        return int(await self._receive())

    async def _receive(self) -> bytes:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        stall, stuck = Stall(self._process.pid, self._timeout), False
        loop.add_reader(self._channel, readable.set)
        try:
            while not readable.is_set() and not (stuck := stall.is_stuck()):
                # The watchdog does not cover the spawner, so a stop signal is simply undone.
                self._process.send_signal(signal.SIGCONT)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):
                        await readable.wait()
        finally:
            loop.remove_reader(self._channel)
        if stuck:
            self._restart()
            raise TimeoutError(
                f"the process that imports torch and forks workers made no progress for {self._timeout:.0f} s"
            )
        if not (answer := self._channel.recv(32)):
            raise ConnectionError("the process that forks them has ended; the log says why")
        return answer
