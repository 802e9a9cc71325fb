"""The gateway's connections to replicas.

A Pod that vanishes with its node sends no reset, so TCP's own keep-alives and timeouts detect the loss. A
timer in the event loop would also expire when a burst of requests delays the loop, and its retries would add
to that burst.
"""

import contextlib
import socket
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from hotseat_shared.http.sockets import Sockets

# How long a replica may acknowledge nothing while the gateway connects, and once it is connected.
CONNECT_MILLISECONDS = 3_000
_SILENT_MILLISECONDS = 25_000


def replica_client(sockets: Sockets) -> aiohttp.ClientSession:
    connector = _Connector(limit=0, socket_factory=lambda address: sockets.counted(_probed_socket(address)))
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        # An error is ignored here, because a connection that is already lost fails when it is used.
        if connection.transport:
            with contextlib.suppress(OSError):
                connected = connection.transport.get_extra_info("socket")
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENT_MILLISECONDS)
        return connection


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    probed = socket.socket(*address[:3])
    probed.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        socket.TCP_KEEPIDLE: 10,
        socket.TCP_KEEPINTVL: 5,
        socket.TCP_USER_TIMEOUT: CONNECT_MILLISECONDS,
    }
    for option, value in options.items():
        probed.setsockopt(socket.IPPROTO_TCP, option, value)
    return probed
