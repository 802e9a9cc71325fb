"""The event writer, before a client that is a queue with room for one write."""

import asyncio

import pytest

from hotseat_shared.http import events
from hotseat_shared.http.events import WAITING, EventWriter


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.01)
    return asyncio.Queue(1)


async def test_a_silent_stream_is_kept_alive_until_it_ends(client):
    writer = EventWriter(client.put)
    async with writer.kept_alive():
        await writer.write(b"a")
        assert [await client.get() for _ in range(3)] == [b"a", WAITING, WAITING]
    await asyncio.sleep(0.05)
    assert client.empty()


@pytest.mark.parametrize("writes", [0, 2], ids=["a keep-alive is stuck", "a token is stuck"])
async def test_a_client_that_stops_reading_is_dropped(client, monkeypatch, writes):
    monkeypatch.setattr(events, "UNREAD_SECONDS", 0.01)
    writer = EventWriter(client.put)
    with pytest.raises(TimeoutError):
        async with writer.kept_alive():
            for _ in range(writes):
                await writer.write(b"a")
            await asyncio.sleep(60)
