"""The link to an engine's control port."""

import asyncio

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_engine.contract import (
    CONTROL_PATH,
    PROTOCOL,
    Adapter,
    AdapterReport,
    Adapters,
    AdapterState,
    Order,
    Report,
    State,
)
from hotseat_operator.arbiter.link import Link
from hotseat_operator.arbiter.platform import ReplicaRecord
from hotseat_operator.policy.terms import Terms


async def test_adapters_go_first_on_each_connection_and_their_states_last_only_as_long():
    adapter = Adapter("sql", "/sql")
    states = (AdapterReport(adapter, AdapterState.READY),)
    # The second connection is to an engine of a release without adapters.
    connections, first_orders, heard = [[states, None, ()], [None]], [], asyncio.Queue()

    async def converse(request):
        await (channel := web.WebSocketResponse()).prepare(request)
        first_orders.append(msgspec.json.decode(await channel.receive_bytes(), type=Order))
        for adapters in connections.pop(0) if connections else []:
            await channel.send_bytes(
                msgspec.json.encode(Report(PROTOCOL, "i", State.AWAKE, adapters=adapters))
            )
        return channel

    app = web.Application()
    app.router.add_get(CONTROL_PATH, converse)
    async with TestServer(app) as engine, aiohttp.ClientSession() as client:
        record = ReplicaRecord("r", "r", ("g",), Terms(), f"http://127.0.0.1:{engine.port}")
        link = Link(client, record, heard.put_nowait)
        link.set_adapters(Adapters((adapter,)))
        running = asyncio.create_task(link.run())
        reports = [await heard.get() for _ in range(5)]
        running.cancel()
    assert [report.adapters if report else "lost" for report in reports] == [states, states, (), "lost", None]
    assert first_orders[:2] == [Adapters((adapter,))] * 2
