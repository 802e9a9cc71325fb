"""One worker process and the ZMQ socket to it."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from hotseat_engine.contract import Problem
from hotseat_engine.core.messages import ToFront, ToWorker

KILLED = "WorkerKilled"

_decoder: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, socket: zmq.asyncio.Socket) -> None:
        self._process = process
        self._socket = socket
        self.killed = False
        # Why it was killed; None if it had done nothing wrong.
        self.fault: Problem | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, inherited: list[int]) -> AsyncIterator["WorkerProcess"]:
        """On the way out the worker is killed and reaped, so its memory is known to be free."""
        # An abstract address leaves no file behind. It has no permissions either, hence the filter.
        address = f"ipc://@hotseat-{secrets.token_hex(12)}"
        with zmq.asyncio.Context.instance().socket(zmq.PAIR) as socket:
            socket.hwm = socket.linger = 0
            socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            socket.bind(address)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "hotseat_engine.worker", address, str(os.getpid())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=inherited,
                start_new_session=True,  # Ctrl-C is for the front, which drains first
            )
            try:
                yield cls(process, socket)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it had started
                await process.wait()

    def send(self, order: ToWorker) -> None:
        # Queued in order until the worker has connected.
        self._socket.send(msgspec.msgpack.encode(order))

    async def receive(self) -> ToFront:
        return _decoder.decode(await self._socket.recv())

    def kill(self, fault: Problem | None) -> None:
        if not self.killed and self._process.returncode is None:
            self.killed, self.fault = True, fault
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    def is_stopped(self) -> bool:
        """By a signal. One that a debugger holds counts too."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        return False

    async def ended(self) -> Problem | None:
        """Waits for its end, and says what went wrong."""
        status = await self._process.wait()
        if self.killed:
            return self.fault
        how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        reason = KILLED if -status in (signal.SIGKILL, signal.SIGTERM) else "WorkerDied"
        return Problem(reason, f"the worker ended {how}", transient=True)
