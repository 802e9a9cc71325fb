"""The ZMQ socket to one worker."""

import asyncio
import contextlib
import os
import secrets
from collections import deque
from collections.abc import Callable
from typing import cast

import msgspec
import zmq

from hotseat_engine.ipc.messages import ToFront, ToWorker

_decoder: msgspec.msgpack.Decoder[ToFront] = msgspec.msgpack.Decoder(ToFront)
# Arithmetic on the enum's members is slow.
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


def new_address() -> str:
    """An abstract address leaves no file behind. It has no permissions either, so filter its socket."""
    return f"ipc://@hotseat-{secrets.token_hex(12)}"


class Channel:
    """It takes messages in the event loop's own callback. `zmq.asyncio` takes twice the time."""

    def __init__(self) -> None:
        self.address = new_address()
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._socket = socket
        socket.hwm = socket.linger = 0
        socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        socket.bind(self.address)
        self._unsent: deque[bytes] = deque()
        self._attend: Callable[[], None] | None = None

    def close(self) -> None:
        self._socket.close()

    def send(self, order: ToWorker) -> None:
        """Orders go out in order, once the worker has connected and `listen` runs."""
        if self._attend and not self._unsent:
            asyncio.get_running_loop().call_soon(self._attend)
        self._unsent.append(msgspec.msgpack.encode(order))

    async def listen(self, hear: Callable[[ToFront], None]) -> None:
        """Runs until cancelled, or until `hear` raises."""
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        ended = loop.create_future()

        def attend() -> None:
            try:
                while not ended.done() and self._move_one(hear):
                    pass
            except Exception as error:
                ended.set_exception(error)

        self._attend = attend
        loop.add_reader(descriptor, attend)
        try:
            attend()
            await ended
        finally:
            loop.remove_reader(descriptor)

    def _move_one(self, hear: Callable[[ToFront], None]) -> bool:
        """The descriptor tells only of a change, so this must be called until nothing moves."""
        events = cast(int, self._socket.get(zmq.EVENTS))
        if self._unsent and events & _WRITABLE:
            # The worker may have died just now.
            with contextlib.suppress(zmq.Again):
                self._socket.send(self._unsent[0], zmq.NOBLOCK)
                self._unsent.popleft()
        elif events & _READABLE:
            hear(_decoder.decode(self._socket.recv(zmq.NOBLOCK)))
        else:
            return False
        return True
