"""The gateway's client, before a listener that accepts nothing: it has room for one connection."""

import asyncio
import errno
import io
import select
import socket

import aiohttp
import pytest

from hotseat_operator.gateway.relay import connections
from hotseat_shared.http.sockets import Sockets


async def test_a_replica_that_cannot_be_dialled_is_given_up_and_one_that_is_slow_is_not(monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_MILLISECONDS", 200)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with connections.replica_client(Sockets()) as client:
            # More than its buffers take, so that the rest stays unacknowledged.
            slow = asyncio.ensure_future(client.post(url, data=io.BytesIO(bytes(2**24))))
            await asyncio.to_thread(select.select, [listener], [], [], 60)
            with pytest.raises(aiohttp.ClientConnectorError) as failure:
                await client.post(url)
            await asyncio.sleep(1)
            assert (failure.value.errno, slow.done()) == (errno.ETIMEDOUT, False)
            slow.cancel()
            # The client would otherwise wait, as it closes, for its unsent bytes to time out.
            listener.close()
