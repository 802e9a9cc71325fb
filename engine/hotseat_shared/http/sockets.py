"""Keeps a server's connections within its process's limit on open files."""

import asyncio
import contextlib
import logging
import resource
import socket
from collections.abc import AsyncIterator, Callable, Iterable

log = logging.getLogger(__name__)

BACKLOG = 2048
# The longest head of a request. A token of a single sign-on, or a browser's cookies, can take many kilobytes.
MAX_HEADER_BYTES = 2**16
_RETRY_SECONDS = 0.1
_MOST_READ_BYTES = 2**15

_Protocol = Callable[[], asyncio.BaseProtocol]


def allow_many_connections() -> None:
    """Raises the limit on open files. The usual 1,024 would refuse clients long before our own limits do."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _CountedSocket(socket.socket):
    on_close: Callable[[], None] | None = None

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """asyncio asks for 256 KiB and keeps a little. The heap would grow to find each such read a place."""
        return super().recv(min(size, _MOST_READ_BYTES), flags)

    def close(self) -> None:
        super().close()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()


class Sockets:
    """Owns the count of the open sockets on one side of a server: its clients', or a gateway's to replicas.

    Most of a side's files are for `max_requests`. A tenth is for connections that are kept alive, so a server
    that is `crowded` closes each one after its response. The rest is for probes, and for telling further
    clients that the queue is full. While even those are in use, clients wait in the kernel's backlog.
    """

    def __init__(self, sides: int = 1) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # The process needs files of its own, and `hotseat up` a few more for each model.
        own = min(64 + limit // 32, limit // 2)
        self._most = (limit - own) // sides
        self._kept_alive = self._most // 10
        self.max_requests = self._most - self._kept_alive - max(self._most // 20, 1)
        self._open = 0
        self._closed = asyncio.Event()
        self._starting: set[asyncio.Task[object]] = set()

    @property
    def crowded(self) -> bool:
        return self._open > self._kept_alive

    def counted(self, uncounted: socket.socket) -> socket.socket:
        """Takes a socket over, and counts it until it is closed."""
        counted = _CountedSocket(fileno=uncounted.detach())
        counted.on_close = self._on_close
        self._open += 1
        return counted

    @contextlib.asynccontextmanager
    async def accepting(self, listeners: Iterable[socket.socket], protocol: _Protocol) -> AsyncIterator[None]:
        """Accepts connections inside the `with`, and then closes the listeners.

        asyncio's own server accepts until the process has no file left, and logs a traceback for each try.
        """
        tasks = {listener: asyncio.create_task(self._accept(listener, protocol)) for listener in listeners}
        try:
            yield
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.wait([*tasks.values(), *self._starting])
            for listener in tasks:
                listener.close()

    async def _accept(self, listener: socket.socket, protocol: _Protocol) -> None:
        loop, logged = asyncio.get_running_loop(), set()
        listener.setblocking(False)
        while True:
            while self._open >= self._most:
                self._closed.clear()
                await self._closed.wait()
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                if error.errno not in logged:
                    logged.add(error.errno)
                    log.warning("cannot accept a connection, so new clients wait: %s", error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            starting = asyncio.create_task(loop.connect_accepted_socket(protocol, self.counted(client)))
            self._starting.add(starting)
            starting.add_done_callback(self._starting.discard)

    def _on_close(self) -> None:
        self._open -= 1
        self._closed.set()
