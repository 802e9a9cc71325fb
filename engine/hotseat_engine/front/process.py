"""One worker process and the ZMQ socket to it."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
from collections.abc import AsyncIterator

import msgspec
import zmq
import zmq.asyncio

from hotseat_engine.contract import Problem
from hotseat_engine.core.messages import ToFront, ToWorker

_decoder: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, socket: zmq.asyncio.Socket) -> None:
        self._process = process
        self._socket = socket
        self.killed = False
        # Why it was killed; None if it had done nothing wrong.
        self._fault: Problem | None = None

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
                    process.kill()
                await process.wait()

    def send(self, order: ToWorker) -> None:
        # Queued in order until the worker has connected.
        self._socket.send(msgspec.msgpack.encode(order))

    async def receive(self) -> ToFront:
        return _decoder.decode(await self._socket.recv())

    def kill(self, fault: Problem | None) -> None:
        if not self.killed and self._process.returncode is None:
            self.killed, self._fault = True, fault
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def ended(self) -> Problem | None:
        """Waits for its end, and says what went wrong."""
        status = await self._process.wait()
        if self.killed:
            return self._fault
        how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        return Problem("WorkerDied", f"the worker ended {how}", transient=True)
