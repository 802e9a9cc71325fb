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
    """An abstract address. It leaves no file behind, but has no permissions, so filter its socket by uid."""
    return f"ipc://@hotseat-{secrets.token_hex(12)}"


class Channel:
    """Owns the socket to one worker, and the messages that have yet to be sent on it.

    It reads in a plain callback of the event loop, because `zmq.asyncio` takes twice the time per message.
    """

    def __init__(self) -> None:
        self.address = new_address()
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._socket = socket
        socket.hwm = socket.linger = 0
        socket.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        socket.bind(self.address)
        self._unsent: deque[bytes] = deque()
        self._pump: Callable[[], None] | None = None

    def close(self) -> None:
        self._socket.close()

    def send(self, message: ToWorker) -> None:
        """Queues a message. The queue drains in order, once the worker has connected and `listen` runs."""
        if self._pump and not self._unsent:
            asyncio.get_running_loop().call_soon(self._pump)
        self._unsent.append(msgspec.msgpack.encode(message))

    async def listen(self, on_message: Callable[[ToFront], None]) -> None:
        """Passes each message to `on_message`, until that raises or this is cancelled."""
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        ended = loop.create_future()

        def pump() -> None:
            try:
                while not ended.done() and self._move_one(on_message):
                    pass
            except Exception as error:
                ended.set_exception(error)

        self._pump = pump
        loop.add_reader(descriptor, pump)
        try:
            pump()
            await ended
        finally:
            loop.remove_reader(descriptor)

    def _move_one(self, on_message: Callable[[ToFront], None]) -> bool:
        """Sends or receives one message. ZMQ's descriptor is edge-triggered, so repeat this until False."""
        events = cast(int, self._socket.get(zmq.EVENTS))
        if self._unsent and events & _WRITABLE:
            # The worker may have died just now.
            with contextlib.suppress(zmq.Again):
                self._socket.send(self._unsent[0], zmq.NOBLOCK)
                self._unsent.popleft()
        elif events & _READABLE:
            on_message(_decoder.decode(self._socket.recv(zmq.NOBLOCK)))
        else:
            return False
        return True
